"""Solutions inside prose: finding one in a reply, and putting one into a prompt."""

import re

from kettle.problems.replies import DEFINES_MODEL_NEW, FENCE, split_thoughts
from kettle.problems.source import clean_solution


def find_solution(reply: str) -> str | None:
    # A server with no reasoning parser leaves the thoughts, and their drafts, in the text.
    _, answer = split_thoughts(reply.lstrip("\ufeff"))
    holds_code = FENCE.search(answer) or DEFINES_MODEL_NEW.search(answer)
    code = clean_solution(answer).strip("\n") if holds_code else ""
    return f"{code}\n" if code.strip() else None


def fenced(source: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", source))])
    return f"{fence}python\n{source.rstrip()}\n{fence}"
