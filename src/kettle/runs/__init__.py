"""Run folders on disk, and what their logs say.

`folder.RunFolder` owns a folder: its run.json (`run_file`), its lock and its episodes.
`episode_log.EpisodeLog` folds and extends one log, whose lines `events_file` reads and writes;
`turns` and `totals` are parts of that fold. `candidate` ranks kernels.
"""
