"""`kettle mcp`: `server` speaks the protocol, `session` holds one client's episodes, and `lasting`
keeps a call going after the client has cancelled it.
"""
