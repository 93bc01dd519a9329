"""`kettle mcp`: `server` speaks the protocol, and `session` holds one client's episodes."""
