"""Episodes as training data: `export` writes a run's logs in the formats of `chat` and `atif`."""
