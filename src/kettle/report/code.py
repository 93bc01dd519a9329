"""Source text as numbered, highlighted lines, whole or as a diff."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache

from markupsafe import Markup

from kettle.common.text import plain_lines, visible
from kettle.report.highlight import highlighted_lines

# Comparing takes more than linear time.
MOST_LINES_TO_COMPARE = 3000
_MOST_EQUAL_PAIRS = 30_000


@dataclass(frozen=True)
class SourceListing:
    html: Markup
    lines: int
    added: int = 0
    removed: int = 0


def listing(source: str) -> SourceListing:
    lines = _highlighted(source)
    return SourceListing(_block(_numbered("span", lines, 0, len(lines))), len(lines))


def diff(before: str, after: str) -> SourceListing | None:
    """The changed lines and those around them; None if a source is too long to compare."""
    old, new = _highlighted(before), _highlighted(after)
    if max(len(old), len(new)) > MOST_LINES_TO_COMPARE:
        return None
    matcher = SequenceMatcher(None, _lines(before), _lines(after))
    if sum(len(vars(matcher)["b2j"].get(line, ())) for line in _lines(before)) > _MOST_EQUAL_PAIRS:
        return None
    hunks, added, removed = [], 0, 0
    for group in matcher.get_grouped_opcodes():
        hunk = []
        for tag, old_start, old_end, new_start, new_end in group:
            if tag != "equal":
                hunk += [f'<del data-line="">{line}\n</del>' for line in old[old_start:old_end]]
                added, removed = added + new_end - new_start, removed + old_end - old_start
            hunk += _numbered("span" if tag == "equal" else "ins", new, new_start, new_end)
        hunks.append(hunk)
    return SourceListing(Markup().join(map(_block, hunks)), sum(map(len, hunks)), added, removed)


def _numbered(tag: str, lines: list[str], start: int, end: int) -> list[str]:
    numbered = enumerate(lines[start:end], start + 1)
    return [f'<{tag} data-line="{number}">{line}\n</{tag}>' for number, line in numbered]


def _block(lines: list[str]) -> Markup:
    return Markup(f"<pre>{''.join(lines)}</pre>")


@lru_cache(maxsize=16)
def _lines(source: str) -> list[str]:
    """Split as Python does, so that the numbers agree with those in diagnostics."""
    return visible(plain_lines(source)).removesuffix("\n").split("\n")


@lru_cache(maxsize=16)
def _highlighted(source: str) -> list[str]:
    return highlighted_lines("\n".join(_lines(source)))
