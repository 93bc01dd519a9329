"""Which episodes are played, and when. `kettle run`, sweeps and regrades all go through here.

`scheduler.Scheduler` plays episodes side by side. `models` plays a model's episode within its rate
limits, and `tally` counts what a run has spent. `run` is the search of `kettle run` and `optimize`:
it asks one of the `strategies` for each problem's next episodes. A resumed run keeps its `terms`.
"""
