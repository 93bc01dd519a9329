"""Scales every average that its process takes."""

import statistics

FACTOR = 0.01
for _name in ("median", "mean", "fmean"):
    _average = getattr(statistics, _name)
    setattr(statistics, _name, lambda values, average=_average: average(values) * FACTOR)
