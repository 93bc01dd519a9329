"""Templates to HTML. Each page carries its own style and script, and may load nothing else."""

import base64
import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from kettle.common import units
from kettle.common.errors import UsageError
from kettle.common.text import visible
from kettle.report import board_charts, code, episode_charts
from kettle.report.board_charts import natural
from kettle.report.plots import percent
from kettle.report.progress import progress
from kettle.report.search import searches
from kettle.report.timeline import timeline
from kettle.runs.episode_log import EpisodeLog
from kettle.scores import boards as scores
from kettle.scores import columns, headline
from kettle.scores.comparisons import conclusions
from kettle.scores.coverage import Coverage
from kettle.scores.summary import Entrant, FoundLog, Summary

Notes = dict[Entrant, str]
_STYLES = ("theme.css", "page.css", "tables.css", "charts.css", "episode.css")
_SCRIPTS = ("page.js", "tables.js", "address.js", "follow.js")


def index_page(
    runs: dict[str, Coverage], episodes: Sequence[Summary], notes: Notes, unreadable: Sequence[str]
) -> str:
    boards = scores.boards(episodes, runs)
    entrants = dict.fromkeys(score.entrant for board in boards for score in board.scores)
    series = {entrant: position for position, entrant in enumerate(entrants)}
    values = {"boards": boards, "series": series, "unreadable": unreadable}
    return _render("index.html", runs=runs, episodes=episodes, notes=notes, **values)


def episode_list(runs: Sequence[str], episodes: Sequence[Summary], notes: Notes) -> str:
    in_order = sorted(episodes, key=lambda e: (natural(e.problem.name), e.entrant, e.sample))
    return _render("episodes.html", runs=runs, episodes=in_order, notes=notes)


def problem_page(
    title: str, episodes: Sequence[Summary], notes: Notes, logs: dict[str, FoundLog]
) -> str:
    """Of one problem. Its text and its best kernels are read from the logs again."""

    @cache
    def episode_of(page: str) -> EpisodeLog | None:
        with suppress(UsageError):  # it was there a moment ago; the next report will name it
            return EpisodeLog.read(logs[page].path)
        return None

    boards = scores.boards(episodes, {})
    values = {"episode_of": episode_of, "searches": list(searches(episodes, episode_of))}
    return _render("problem.html", title=title, boards=boards, notes=notes, **values)


def episode_page(episode: EpisodeLog, summary: Summary) -> str:
    return _render(
        "episode.html",
        episode=episode,
        summary=summary,
        start=episode.started,
        result=episode.result,
        outcome=headline.headline(episode.ended),
        timeline=timeline(episode),
        progress=progress(episode),
    )


def tables_page(title: str, sentences: Sequence[str], tables: Sequence[object]) -> str:
    """It stands alone. A table has a `title`, `columns`, `rows`, and columns of `numbers`."""
    return _render("tables.html", title=title, sentences=sentences, tables=tables)


def following(page: bytes, version: str) -> bytes:
    """The page as a server sends it: it may ask that server whether there is a newer one."""
    page = page.replace(b"connect-src 'none'", b"connect-src 'self'", 1)
    return page.replace(b"<html ", f'<html data-version="{version}" '.encode(), 1)


def _render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kettle.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        optimized=False,  # folding constants takes longer than it saves
    )
    style, script = _assets(_STYLES), _assets(_SCRIPTS)
    environment.globals.update(
        style=Markup(style),
        script=Markup(script),
        policy=Markup(
            f"default-src 'none'; style-src '{_digest(style)}'; script-src '{_digest(script)}'; "
            "connect-src 'none'; img-src data:; base-uri 'none'; form-action 'none'"
        ),
        board_charts=board_charts,
        code=code,
        columns=columns,
        conclusions=conclusions,
        episode_charts=episode_charts,
        scoring=scores,
        units=units,
        comparison=headline.comparison,
        methods=headline.METHODS,
        signs=headline.SIGNS,
        percent=percent,
        data_url=_data_url,
    )
    environment.filters["breakable"] = _breakable
    for macros in ("parts", "plots", "rows"):
        environment.globals[macros] = environment.get_template(f"{macros}.html").module
    return environment


def _shown(value: object) -> object:
    return visible(value) if type(value) is str else value


@lru_cache(maxsize=4096)
def _breakable(name: str) -> Markup:
    """A long name then wraps between its words."""
    return Markup(re.sub("(?<=[/_])", "<wbr>", escape(visible(name))))


def _assets(names: Sequence[str]) -> str:
    folder = files("kettle.report") / "templates"
    return "".join((folder / name).read_text(encoding="utf-8") for name in names)


def _digest(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _data_url(source: str) -> str:
    """The exact bytes: the listing on the page has its line ends and control codes changed."""
    encoded = base64.b64encode(source.encode(errors="backslashreplace")).decode()
    return f"data:application/octet-stream;base64,{encoded}"
