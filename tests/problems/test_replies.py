import json
import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.agent.code_block import find_solution
from kettle.problems.replies import split_thoughts
from kettle.problems.source import clean_solution
from kettle.records.events import SUBMIT
from kettle.rl.actions import read_action
from kettle.tools.table import TOOLS

seeded = settings(derandomize=True, max_examples=250, deadline=None, database=None)

DRAFT = "class ModelNew:\n    draft = 1\n"
TAGGED = [
    "x = 1",
    "# <think>",
    "y = 2  # not </think> yet",
    "a = '</think>'",
    'b = "<think>it\'s</think>"',
    'c = r"""\n// <think>\n</think>\n"""',
]
FENCED = ['"""Use:\n```python\nrun()\n```\n</think>\n"""', "# as in ```\nz = '```'"]
THOUGHTS = [
    "It's a sum, isn't it",
    "use #pragma unroll",
    "```",
    "in a fence: ```",
    f"```python\n{DRAFT}```",
    f"Try: ```python\n{DRAFT}",
    f"```python\n# </think>\n{DRAFT}```",
    '```python\nsource = """\n```',
]


def codes(statements):
    lines = st.lists(st.sampled_from(statements), max_size=3)
    return st.tuples(lines, lines).map(
        lambda parts: "\n".join(["import os", *parts[0], "class ModelNew:\n    n = 2", *parts[1]])
    )


@st.composite
def reasonings(draw):
    thoughts = "\n".join(draw(st.lists(st.sampled_from(THOUGHTS), max_size=4)))
    opening = draw(st.sampled_from(["", "<think>", "<think>\n"]))
    closing = draw(st.sampled_from(["\n</think>\n\n", "\nThat's it.</think>"]))
    return draw(st.sampled_from(["", opening + thoughts + closing]))


@st.composite
def answers(draw, code):
    fence = draw(st.sampled_from(["```", "````", "~~~"]))
    before = draw(st.sampled_from(["", "Here's one:\n", "Here's one: ", "1. ", "## Code\n\n"]))
    label = draw(st.sampled_from(["python", "py ", ""]))
    margin = draw(st.sampled_from(["", "   ", "\t"]))
    closing = draw(st.sampled_from([f"\n{margin}{fence}", fence]))
    after = draw(
        st.sampled_from(["", "\nIt's fast.", "\nRun:\n```sh\nls\n```", "\nNo `</think>`."])
    )
    return f"{before}{margin}{fence}{label}\n{textwrap.indent(code, margin)}{closing}{after}"


@seeded
@given(st.data(), reasonings(), codes(TAGGED + FENCED), st.sampled_from(["\n", "\r\n"]))
def test_the_code_is_found_whole_and_keeps_its_lines(data, reasoning, code, newline):
    reply = reasoning + data.draw(answers(code) | st.just(code))
    assert find_solution(reply.replace("\n", newline)) == code + "\n"
    cleaned = clean_solution(reply.replace("\n", newline))
    assert cleaned.strip() == code
    assert cleaned.split("import os")[0] == "\n" * reply.split("import os")[0].count("\n")


@seeded
@given(st.data(), reasonings(), codes(TAGGED))
def test_broken_code_is_found_too_and_no_draft_instead(data, reasoning, code):
    code += "\ndef broken(:"
    assert find_solution(reasoning + data.draw(answers(code) | st.just(code))) == code + "\n"


@seeded
@given(reasonings(), st.lists(st.sampled_from(THOUGHTS), max_size=4).map("\n".join))
def test_a_draft_is_never_the_solution(reasoning, unfinished):
    assert find_solution(f"{reasoning}I give up.") is None
    assert find_solution(f"<think>{unfinished}") is None
    assert "draft" not in clean_solution(f"{reasoning}I give up.")


@seeded
@given(reasonings(), codes(TAGGED + FENCED))
def test_a_tool_call_keeps_the_tags_in_its_code(reasoning, code):
    call = json.dumps({"name": "submit_kernel", "arguments": {"kernel_code": code}})
    (read,) = read_action(
        f"{reasoning}<tool_call>\n{call}\n</tool_call>", 1, [TOOLS[SUBMIT].spec()]
    ).calls
    assert json.loads(read.arguments) == {"kernel_code": code}


@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{DRAFT.rstrip()}``` That's all.",
        f"Put it in ```\n```\n{DRAFT}```",
        f"<think>```\nuse #pragma unroll</think>Here: ```python\n{DRAFT}```",
        f"```python\n{DRAFT}```\nIn C++:\n```cpp\nint x; // </think>\n```",
        f"<think>```python\nx = 1  # hm</think>\n```python\n{DRAFT}```",
        f"It said:\n```\n  foo(x);\n  ^~~~\n```\n```\n{DRAFT}```",
    ],
)
def test_marks_in_odd_places(reply):
    assert find_solution(reply) == DRAFT


def test_thoughts_are_kept_apart():
    assert split_thoughts("<think>a</think>b<think>c") == ("ac", "b")


@pytest.mark.parametrize(
    "unit",
    [
        *("~", "`", " ", "```\n", "#<think>", "# ```\n", "```\n'''\n\"\"\"\n", '\\"""', "<think>'"),
        *('<tool_call>\\"', '<tool_call>""', "```a\n#</think>\n", "``` "),
    ],
)
def test_a_long_reply_takes_no_quadratic_time(unit):
    start = time.process_time()
    find_solution(f"```\n{unit * (200_000 // len(unit))}`")
    assert time.process_time() - start < 20  # under 1 s; minutes if it were quadratic
