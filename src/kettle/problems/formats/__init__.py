"""`format` says what a problem format is, `table` lists them, and each has a file of its own."""
