"""Real cameras: streamproc beside a hand-written script, and RTSP cameras through faults."""
