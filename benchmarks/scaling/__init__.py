"""Workers, links and the gateway, measured for docs/scaling.md."""
