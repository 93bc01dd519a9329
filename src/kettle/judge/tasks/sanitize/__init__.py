"""The `sanitizer` task, and the reader of compute-sanitizer's `output`."""
