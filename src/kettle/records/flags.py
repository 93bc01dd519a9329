"""The table of flags: what a result says beside its verdict."""

from collections.abc import Collection

# Each with its warning, if it casts doubt on a pass. A baseline adds `NAME_baseline_failed`.
FLAGS: dict[str, str | None] = {
    "degenerate_problem": "The output hardly depends on the inputs, so a wrong kernel could pass.",
    "unstable_problem": "The problem magnifies rounding errors, so a wrong kernel could pass.",
    "eval_mode": "Dropout is live in this module, so it is graded in eval mode.",
    "untimed_interpreter": "It ran only in an interpreter, so its speed is unknown.",
    "timing_disturbed": "Other programs kept the device busy, so its speed is unknown.",
    "timing_unconfirmed": "The judge could not confirm its time, so its speed is unknown.",
    "timer_overruled": "Its process reported too short a time, so the judge's own is given.",
    **dict.fromkeys(("random_forward", "shapes_redrawn", "no_fp64_truth")),
    **dict.fromkeys(("parameters_unchanged", "single_rank", "stream_not_held", "no_ceilings")),
    **dict.fromkeys(("below_estimated_floor", "energy_not_measured", "coarse_clock")),
}


def warnings_for(flags: Collection[str]) -> list[str]:
    return [warning for flag, warning in FLAGS.items() if warning and flag in flags]
