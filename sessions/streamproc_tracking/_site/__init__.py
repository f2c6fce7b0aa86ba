"""`streamproc track --config site.toml`: many cameras, and their events sent on. See docs/cameras.md."""
