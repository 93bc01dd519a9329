"""The `profiler` task. It times kernels, reads `counters` from `ncu`, and gives `hints`."""
