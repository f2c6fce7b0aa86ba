"""What travels between client, router and worker. No I/O."""
