"""From a client's bytes to 16 kHz samples, and the detector that finds the voice in them."""
