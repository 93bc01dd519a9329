"""The first release's `default` and `all` held fewer tools. Those two sets now have other names."""

import re
from collections.abc import Mapping

TOOL_SETS_EDITION = 2
_RENAMED = {"default": "popcorn", "all": "popcorn_all"}


def as_named_now(first_edition_choice: str) -> str:
    return _replace(first_edition_choice, _RENAMED)


def as_first_named(choice: str) -> str:
    return _replace(choice, {new: old for old, new in _RENAMED.items()})


def _replace(choice: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), choice)
