"""Noticing a changed config. A sweep may grow, but what its episodes meant must stay."""

import json
from collections.abc import Iterator
from typing import Any

from kettle.common.errors import UsageError
from kettle.problems.source import read_text
from kettle.records.job import MIB
from kettle.runs.episode_log import EpisodeStatus
from kettle.runs.run_file import SweepTerms, SweptModel, SweptProblem
from kettle.sweep.plan import Sweep, SweptTask, digest
from kettle.sweep.toml_file import Place

# These decide whether an episode gets through, and not what it comes to.
FREE = {("budget", "request_timeout_s"), ("budget", "max_retries"), ("settings", "require_sandbox")}
DIGESTS = ("prompts", "source", "start_from")


def terms_of(sweep: Sweep, earlier: SweepTerms | None) -> SweepTerms:
    """What has left the config is remembered, since its episodes stay."""
    config = sweep.config
    templates = sorted(sweep.prompts.glob("[!.]*.jinja")) if sweep.prompts else []
    texts = [text for path in templates for text in (path.name, read_text(path, MIB))]
    models = {
        label: SweptModel(**entry.model_dump(include=set(SweptModel.model_fields)))
        for label, entry in sweep.models.items()
    }
    problems = {name: _problem_terms(task) for name, task in sweep.tasks.items()}
    return SweepTerms(
        settings=config.settings,
        budget=config.budget,
        fallback=config.fallback,
        hide_speedup=config.hide_speedup,
        prompts=digest(*texts) if texts else None,
        models=(earlier.models if earlier else {}) | models,
        problems=(earlier.problems if earlier else {}) | problems,
    )


def outdated(
    sweep: Sweep, old: SweepTerms, new: SweepTerms, stored: dict[str, EpisodeStatus]
) -> set[str]:
    """The episodes that a change touches. It is refused if any holds a reply or a verdict."""
    touched: set[str] = set()
    before = old.model_dump(mode="json", include=set(SweepTerms.model_fields))
    for place, was, now in differences(before, new.model_dump(mode="json")):
        is_new_entry = len(place) == 2 and isinstance(now, dict)
        if place in FREE or is_new_entry:
            continue
        ids = [id_ for id_, episode in stored.items() if _touches(place, episode)]
        if worked := [id_ for id_ in ids if stored[id_].holds_work]:
            raise UsageError(_refusal(sweep, place, was, now, worked))
        touched.update(ids)
    return touched


def differences(old: Any, new: Any, place: Place = ()) -> Iterator[tuple[Place, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield place, old, new


def _problem_terms(task: SweptTask) -> SweptProblem:
    sized = (text for pair in sorted(task.problem.sized_sources.items()) for text in pair)
    return SweptProblem(
        source=digest(task.problem.source, *sized),
        start_from=digest(task.start.source) if task.start else None,
        source_gpu=task.start.gpu if task.start else None,
    )


def _touches(place: Place, episode: EpisodeStatus) -> bool:
    owners = {"models": episode.label, "problems": episode.problem}
    return place[0] not in owners or place[1] == owners[str(place[0])]


def _refusal(sweep: Sweep, place: Place, was: Any, now: Any, ids: list[str]) -> str:
    shown = [json.dumps(value)[:80] if value is not None else "unset" for value in (was, now)]
    change = "has changed" if place[-1] in DIGESTS else f"was {shown[0]} and is now {shown[1]}"
    subject, way_out = "This", "Put it back, or start another run folder with --out."
    if place[0] == "models":
        place = ("models", list(sweep.models).index(str(place[1])), *place[2:])
        way_out = "Put it back, or give the changed model a name of its own."
    elif place[0] == "problems":
        subject, place = f"The {place[-1]} of {place[1]}", ()
        way_out = f"Put it back, or remove the folders of those episodes, such as {ids[0]}."
    held = f"{sweep.folder} holds episodes from before that ({len(ids):,})"
    return sweep.file.say(place, f"{subject} {change}, but {held}. {way_out}")
