"""Counting tracks at lines and in zones."""
