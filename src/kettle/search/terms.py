"""What gives a run's episodes their meaning, and so must be the same when it resumes."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kettle.agent.plan import Plan
from kettle.common.errors import spell
from kettle.problems.source import read_text
from kettle.records.events import StartingPoint
from kettle.records.job import MIB, Problem
from kettle.records.options import declared
from kettle.runs.run_file import Run, SweptProblem

Place = tuple[str | int, ...]

# These decide whether an episode gets through, and not what it comes to.
FREE = {("budget", "request_timeout_s"), ("budget", "max_retries"), ("settings", "require_sandbox")}
_DIGESTS = ("prompts", "source", "start_from")


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()


def templates_digest(folder: Path | None) -> str | None:
    templates = sorted(folder.glob("[!.]*.jinja")) if folder else []
    texts = [text for path in templates for text in (path.name, read_text(path, MIB))]
    return digest(*texts) if texts else None


def problem_terms(problem: Problem, start: StartingPoint | None) -> SweptProblem:
    others = problem.sized_sources | problem.files | problem.blobs
    sized = (text for pair in sorted(others.items()) for text in pair)
    return SweptProblem(
        source=digest(problem.source, *sized),
        start_from=digest(start.source) if start else None,
        source_gpu=start.gpu if start else None,
    )


def differences(old: Any, new: Any, place: Place = ()) -> Iterator[tuple[Place, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*place, key))
    elif old != new:
        yield place, old, new


def describe_change(place: Place, was: Any, now: Any) -> str:
    shown = [json.dumps(value)[:80] if value is not None else "unset" for value in (was, now)]
    return "has changed" if place[-1] in _DIGESTS else f"was {shown[0]} and is now {shown[1]}"


def changed_term(old: Run, new: Run) -> str | None:
    """The first, by the name that the user knows. Problems may come and go, and rounds be added."""
    for place, was, now in differences(_terms(old), _terms(new)):
        if place not in FREE and not (place[0] == "problems" and len(place) == 2):
            return f"{_name(place)} {describe_change(place, was, now)}"
    return None


def _terms(run: Run) -> dict[str, Any]:
    terms = run.model_dump(mode="json", exclude={"at", "planned", "rows", "strays", "environment"})
    search = terms.pop("search")
    return {"device": run.environment.device.name, **terms, **search, "rounds": None}


def _name(place: Place) -> str:
    if place[0] == "problems":
        return f"The source of {place[1]}" if place[2] == "source" else spell(str(place[2]))
    names = {each.path[-1]: each.option.flag or key for key, each in declared(Plan).items()}
    return spell(next((names[part] for part in reversed(place) if part in names), str(place[0])))
