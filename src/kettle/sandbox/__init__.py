"""Confined processes: the fork server, the layers around each child, and the channel."""
