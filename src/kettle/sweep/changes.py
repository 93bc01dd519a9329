"""Noticing a changed config. A sweep may grow, but what its episodes meant must stay."""

from typing import Any

from kettle.common.errors import UsageError
from kettle.runs.episode_log import EpisodeStatus
from kettle.runs.run_file import SweepTerms, SweptModel
from kettle.search.terms import (
    FREE,
    Place,
    describe_change,
    differences,
    problem_terms,
    templates_digest,
)
from kettle.sweep.plan import Sweep


def terms_of(sweep: Sweep, earlier: SweepTerms | None) -> SweepTerms:
    """What has left the config is remembered, since its episodes stay."""
    config = sweep.config
    models = {
        label: SweptModel(**entry.model_dump(include=set(SweptModel.model_fields)))
        for label, entry in sweep.models.items()
    }
    problems = {name: problem_terms(task.problem, task.start) for name, task in sweep.tasks.items()}
    return SweepTerms(
        settings=config.settings,
        budget=config.budget,
        fallback=config.fallback,
        hide_speedup=config.hide_speedup,
        prompts=templates_digest(sweep.prompts),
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


def _touches(place: Place, episode: EpisodeStatus) -> bool:
    owners = {"models": episode.label, "problems": episode.problem}
    return place[0] not in owners or place[1] == owners[str(place[0])]


def _refusal(sweep: Sweep, place: Place, was: Any, now: Any, ids: list[str]) -> str:
    change = describe_change(place, was, now)
    subject, way_out = "This", "Put it back, or start another run folder with --out."
    if place[0] == "models":
        place = ("models", list(sweep.models).index(str(place[1])), *place[2:])
        way_out = "Put it back, or give the changed model a name of its own."
    elif place[0] == "problems":
        subject, place = f"The {place[-1]} of {place[1]}", ()
        way_out = f"Put it back, or remove the folders of those episodes, such as {ids[0]}."
    held = f"{sweep.folder} holds episodes from before that ({len(ids):,})"
    return sweep.file.say(place, f"{subject} {change}, but {held}. {way_out}")
