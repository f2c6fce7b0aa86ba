"""The Whisper model, and the beam search that drives it."""
