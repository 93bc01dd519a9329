"""Timing: the `timers`, device timestamps (`cupti`), the stream `hold`, the device's `ceilings`,
waits for a core (`run_queue`), the `work` of a call, and a `batch` of calls that the judge times.
"""
