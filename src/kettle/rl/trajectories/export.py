"""Exporting the episodes of run folders, from their event logs alone."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from kettle.agent.providers.api import Json
from kettle.common.errors import UsageError
from kettle.common.files import unused_path, writing
from kettle.records.events import RESUMABLE, EpisodeEnded
from kettle.rl.reward import Reward, reward_of
from kettle.rl.trajectories.atif import atif
from kettle.rl.trajectories.chat import chat_messages, chat_tools, contexts
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder

CHAT_FILE = "chat.jsonl"
ATIF_FOLDER = "atif"


def export_trajectories(
    runs: Sequence[Path], out: Path, only_correct: bool = False, arguments_as_text: bool = False
) -> int:
    """Returns the number of episodes. Those in which no model replied are left out."""
    if empty := [run for run in runs if not RunFolder(run).logs()]:
        raise UsageError(f"{empty[0]} is not a run folder with an episode in it.")
    folders = map(RunFolder, dict.fromkeys(run.resolve() for run in runs))
    episodes = ((f"{f.path.name}/{id_}", log) for f in folders for id_, log in f.episodes())
    if found := [name for name in (CHAT_FILE, ATIF_FOLDER) if os.path.lexists(out / name)]:
        raise UsageError(f"{out} already holds {found[0]}. Choose another folder with --out.")
    try:
        (out / ATIF_FOLDER).mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot make {out / ATIF_FOLDER}: {error.strerror}.") from error
    count = 0
    with writing(out), (out / CHAT_FILE).open("x", encoding="utf-8") as chat:
        for name, log in episodes:
            started, facts = log.started, _facts(name, log)
            if not log.replies or (only_correct and not (facts["reward"] or {}).get("correct")):
                continue
            count += 1
            for steps in contexts(log.messages):
                line = {
                    "format_version": 1 if arguments_as_text else 2,
                    "messages": chat_messages(started, steps, arguments_as_text),
                    "tools": chat_tools(started),
                    "metadata": facts,
                }
                chat.write(json.dumps(line) + "\n")
            document = atif(name, started, log.messages, {"format_version": 1, **facts})
            path = unused_path(out / ATIF_FOLDER, name, ".json")
            path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return count


def episode_reward(ended: EpisodeEnded) -> Reward:
    """For the model's own submission. A fault of the provider or the machine gives none."""
    if ended.ending in RESUMABLE:
        return Reward(total=None, correct=None, speed=None, result=ended.result)
    return reward_of(None if ended.fallback else ended.result)


def _facts(name: str, log: EpisodeLog) -> Json:
    started, ended, result = log.started, log.ended, log.result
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
        "speedup": result.speedup if result else None,
        "reward": episode_reward(ended).model_dump(exclude={"result"}) if ended else None,
    }
