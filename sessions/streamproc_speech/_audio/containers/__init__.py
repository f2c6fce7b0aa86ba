"""Readers that split a live stream's container into packets.

FFmpeg's demuxers pull their input, read ahead, and cannot be saved in a snapshot. These readers are fed
chunks and hold only plain data. FFmpeg gets only their packets, in the few decoders that they name.
"""
