"""Solutions inside prose: finding one in a reply, and putting one into a prompt."""

import re

from kettle.common.text import plain_lines
from kettle.problems.formats.format import MODEL_NEW
from kettle.problems.replies import FENCE, defines, split_thoughts
from kettle.problems.source import clean_solution


def find_solution(reply: str, entry_name: str = MODEL_NEW) -> str | None:
    # A server with no reasoning parser leaves the thoughts, and their drafts, in the text.
    _, answer = split_thoughts(plain_lines(reply), entry_name)
    holds_code = FENCE.search(answer) or defines(answer, entry_name)
    code = clean_solution(answer, entry_name).strip("\n") if holds_code else ""
    return f"{code}\n" if code.strip() else None


def fenced(source: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", source))])
    return f"{fence}python\n{source.rstrip()}\n{fence}"
