"""The protocols that run on websockets. Handlers' packages add their own protocols by entry point."""
