"""Frames that come one to a request, from clients that keep nothing between them."""
