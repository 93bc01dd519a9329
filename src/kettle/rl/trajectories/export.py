"""Exporting the episodes of run folders, from their event logs alone."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from kettle.agent.folder import new_name, writing
from kettle.agent.journal import Journal
from kettle.agent.state import State
from kettle.common.errors import UsageError
from kettle.records.events import RESUMABLE, EpisodeEnded
from kettle.rl.reward import Reward, reward_of
from kettle.rl.trajectories.atif import atif
from kettle.rl.trajectories.chat import Json, chat_messages, chat_tools, contexts
from kettle.runs.layout import event_logs

CHAT_FILE = "chat.jsonl"
ATIF_FOLDER = "atif"


def export_trajectories(runs: Sequence[Path], out: Path, only_correct: bool = False) -> int:
    """Returns the number of episodes. Those in which no model replied are left out."""
    logs = {log.resolve(): None for run in runs for log in _logs_of(run)}
    if found := [name for name in (CHAT_FILE, ATIF_FOLDER) if os.path.lexists(out / name)]:
        raise UsageError(f"{out} already holds {found[0]}. Choose another folder with --out.")
    try:
        (out / ATIF_FOLDER).mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot make {out / ATIF_FOLDER}: {error.strerror}.") from error
    count = 0
    with writing(out), (out / CHAT_FILE).open("x", encoding="utf-8") as chat:
        for name, state in _episodes(list(logs)):
            started, facts = state.started, _facts(name, state)
            if only_correct and not (facts["reward"] or {}).get("correct"):
                continue
            count += 1
            for steps in contexts(state.steps):
                line = {"messages": chat_messages(started, steps), "tools": chat_tools(started)}
                chat.write(json.dumps({"format_version": 1, **line, "metadata": facts}) + "\n")
            document = atif(name, started, state.steps, {"format_version": 1, **facts})
            path = new_name(out / ATIF_FOLDER, name, ".json")
            path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return count


def episode_reward(ended: EpisodeEnded) -> Reward:
    """For the model's own submission. A fault of the provider or the machine gives none."""
    if ended.ending in RESUMABLE:
        return Reward(total=None, correct=None, speed=None, result=ended.result)
    return reward_of(None if ended.fallback else ended.result)


def _logs_of(run: Path) -> list[Path]:
    if not (logs := event_logs(run)):
        raise UsageError(f"{run} is not a run folder with an episode in it.")
    return logs


def _episodes(logs: Sequence[Path]) -> Iterator[tuple[str, State]]:
    for log in logs:
        try:
            journal = Journal.read(log.parent)
        except UsageError as error:
            warnings.warn(f"Left out: {error}", stacklevel=1)
            continue
        if journal and journal.state.replies:
            yield f"{log.parents[2].name}/{log.parent.name}", journal.state


def _facts(name: str, state: State) -> Json:
    started, ended = state.started, state.ended
    result = ended.result if ended else None
    return {
        "episode": name,
        "model": started.model,
        "problem": started.problem.name,
        "backend": started.backend,
        "precision": started.settings.precision,
        "device": started.machine.device.name,
        "ending": ended.ending if ended else None,
        "fallback": bool(ended and ended.fallback),
        "verdict": result.verdict if result else None,
        "reason": result.reason if result else None,
        "speedup": result.timing.speedup if result and result.timing else None,
        "reward": episode_reward(ended).model_dump(exclude={"result"}) if ended else None,
    }
