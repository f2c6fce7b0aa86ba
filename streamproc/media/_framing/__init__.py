"""Making the frames that a client sends: the video's own packets, or JPEGs."""
