"""Run folders in, a folder of pages out. Only what has changed is written again."""

import hashlib
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from kettle.common.errors import UsageError
from kettle.common.files import replacing, writing
from kettle.common.text import ANY_STEM
from kettle.report import pages
from kettle.report.parallel import spread
from kettle.runs.episode_log import EpisodeLog
from kettle.scores.boards import grouped, notes
from kettle.scores.coverage import read_coverage
from kettle.scores.reading import Unreadable, find_logs, made_from_log, name_runs
from kettle.scores.summary import FoundLog, Summary, summarise

INDEX, EPISODE_LIST = "index.html", "episodes.html"
_LEDGER_FILE = ".ledger.json"
_FOLDERS = ("episodes", "problems")
# How every release's pages and ledger begin.
_OWN_PAGE = re.compile(
    r'<!doctype html>\s+<html lang="en">\s+<head>\s+<meta charset="utf-8">\s+'
    r'<meta http-equiv="Content-Security-Policy" content="default-src '
    r".*? · kettle</title>",
    re.DOTALL,
)
_OWN_LEDGER = re.compile(r'\{"code":"\w+","pages":')


@dataclass(slots=True)
class _Page:
    made_from: str  # changes whenever the page would
    stamp: str  # of the file as it was written
    summary: Summary | None = None


@dataclass
class _Ledger:
    """What is in the folder. A cache: without it, every page is written again."""

    code: str
    pages: dict[str, _Page] = field(default_factory=dict)


_LEDGER = TypeAdapter(_Ledger)


def write_report(runs: Sequence[Path], out: Path) -> Path:
    """Write the pages of these runs, and return the path of their index.

    A log that cannot be read is named in the index and in a logged warning.
    """
    Site(runs, out).refresh()
    return out / INDEX


def check_site(folder: Path) -> None:
    """Raises UsageError if a report in this folder would replace what kettle did not write."""
    for each in (folder, *(folder / name for name in _FOLDERS)):
        if os.path.lexists(each) and not os.path.isdir(each):  # noqa: PTH112 (never raises)
            raise UsageError(f"Cannot make the report in {folder}: {each} is not a folder.")
    hashed = [page for name in _FOLDERS for page in (folder / name).glob(f"{ANY_STEM}.html")]
    for page in (folder / INDEX, folder / EPISODE_LIST, *hashed):
        _check_page(page)


class Site:
    def __init__(self, runs: Sequence[Path], out: Path) -> None:
        self.out = out
        self._runs = name_runs(runs)
        check_site(out)
        self.pages = _read_ledger(out / _LEDGER_FILE).pages  # by path within `out`
        self._unreadable: list[Unreadable] = []

    def refresh(self) -> None:
        try:
            for folder in _FOLDERS:
                (self.out / folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the report in {self.out}: {error.strerror}.") from error
        logs = {log.page: log for log in find_logs(self._runs)}
        current = self._episode_pages(logs)
        episodes = [page.summary for page in current.values() if page.summary]
        about = notes(episode.entrant for episode in episodes)
        runs, faults = list(self._runs), [fault.shareable for fault in self._unreadable]

        def update(
            name: str, shown: Sequence[Summary], render: Callable[[], str], more: object = ()
        ) -> None:
            sources = [(e.page, current[e.page].made_from, about[e.entrant]) for e in shown]
            made_from = hashlib.sha256(ascii((sources, runs, more)).encode()).hexdigest()
            current[name] = self._kept(name, made_from) or _Page(
                made_from, _write_page(self.out / name, render())
            )

        problems = grouped(episodes, lambda episode: episode.problem)
        namesakes = Counter(problem.name for problem in problems)
        for problem, own in problems.items():
            version = f" ({Path(problem.page).stem[-6:]})" if namesakes[problem.name] > 1 else ""
            title = f"{problem.name}{version} · {', '.join(runs)}"
            update(problem.page, own, partial(pages.problem_page, title, own, about, logs), title)
        update(EPISODE_LIST, episodes, partial(pages.episode_list, runs, episodes, about))
        coverage = read_coverage(self._runs, episodes)
        index = partial(pages.index_page, coverage, episodes, about, faults)
        update(INDEX, episodes, index, (faults, coverage))
        if current != self.pages and _may_replace(self.out / _LEDGER_FILE, _OWN_LEDGER):
            _write(self.out / _LEDGER_FILE, _LEDGER.dump_json(_Ledger(_code_digest(), current)))
        self.pages = current

    def _episode_pages(self, logs: dict[str, FoundLog]) -> dict[str, _Page]:
        found: dict[str, _Page | Unreadable | None] = {
            name: self._kept(name, _stamp(log.path)) for name, log in logs.items()
        }
        stale = [logs[name] for name, page in found.items() if page is None]
        written = spread(partial(_write_episode, self.out), stale)
        found.update(zip((log.page for log in stale), written, strict=True))
        warned_of = set(self._unreadable)
        self._unreadable = [fault for fault in written if isinstance(fault, Unreadable)]
        for fault in self._unreadable:
            if fault not in warned_of:
                fault.warn()
        return {name: page for name, page in found.items() if isinstance(page, _Page)}

    def _kept(self, name: str, made_from: str) -> _Page | None:
        page = self.pages.get(name)
        fresh = page and page.made_from == made_from and page.stamp == _stamp(f"{self.out}/{name}")
        return page if fresh else None


def _write_episode(out: Path, log: FoundLog) -> _Page | Unreadable:
    made_from = _stamp(log.path)  # before reading, so that a line added meanwhile is not missed

    def render(log: FoundLog, episode: EpisodeLog) -> tuple[Summary, str]:
        summary = summarise(log, episode)
        return summary, pages.episode_page(episode, summary)

    if isinstance(made := made_from_log(log, render), Unreadable):
        return made
    summary, html = made
    return _Page(made_from, _write_page(out / log.page, html), summary)


def _read_ledger(path: Path) -> _Ledger:
    with suppress(OSError, ValidationError):
        ledger = _LEDGER.validate_json(path.read_bytes())
        if ledger.code == _code_digest():
            return ledger
    return _Ledger(_code_digest())


@cache
def _code_digest() -> str:
    """So that no page outlives a change to its making, in which many packages have a part."""
    here = Path(__file__).parent
    files = sorted([*here.parent.rglob("*.py"), *here.glob("templates/*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _stamp(path: Path | str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def _may_replace(path: Path, own: re.Pattern[str]) -> bool:
    """By its content, as the ledger may be gone or out of date. kettle makes no links here."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return False
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(2**11)  # holds any but a very long title
            return not start or bool(own.match(start) or own.match(start + file.read(2**20)))
    except OSError:
        return not os.path.lexists(path)


def _check_page(path: Path) -> None:
    if not _may_replace(path, _OWN_PAGE):
        raise UsageError(
            f"The report would replace {path}, which kettle did not write. "
            "Move it, or choose another folder with --out."
        )


def _write_page(path: Path, html: str) -> str:
    _check_page(path)  # again: a report that is served outlives the first check
    return _write(path, html.encode())


def _write(path: Path, content: bytes) -> str:
    """Replace the file in one step, so that a browser never loads half of it. Gives its stamp."""
    with writing(path.parent), replacing(path) as draft:
        draft.write_bytes(content)
        return _stamp(draft)
