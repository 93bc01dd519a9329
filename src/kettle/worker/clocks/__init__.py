"""Timing: the `timers`, device timestamps (`cupti`), the stream `hold`, the device's `ceilings`."""
