"""Segments as text, subtitles or JSON lines."""
