"""Code that is copied into exported folders. It imports torch, and nothing of kettle."""
