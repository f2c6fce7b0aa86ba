"""Motion between two pictures: of boxes, by optical flow, and of the camera itself."""
