"""Deepgram's live transcription protocol, over the handler named `speech`."""
