"""Which episodes are played, and when. `kettle run`, sweeps and regrades all go through here.

`scheduler.Scheduler` asks one of the `strategies` for the next episodes, and plays them side by
side. `models` plays a model's episode within its rate limits, `tally` counts what a run has spent,
and `run` is the search of `kettle run` and `optimize`.
"""
