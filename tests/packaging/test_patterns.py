"""Before 3.11.5, Python lets a possessive group keep what its last, failed turn had read.

Debian 12 ships 3.11.2. A final branch that cannot match, `|(?!)`, puts the position back.
"""

import re
from pathlib import Path

import kettle

_UNGUARDED = re.compile(r"(?<!\\)(?<!\|\(\?!\))\)(?:[*+?]|\{+[\d,]+\}+)\+")


def test_every_possessive_group_ends_in_a_branch_that_cannot_match():
    assert _UNGUARDED.search("(?:(?!ab).)*+") and not _UNGUARDED.search("(?:(?!ab).|(?!))*+")
    sources = Path(kettle.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if _UNGUARDED.search(path.read_text())] == []
