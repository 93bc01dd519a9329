import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.episodes import PROBLEM, WRONG

from kettle.common.errors import UsageError
from kettle.executor.grader import Grader
from kettle.records.job import Settings
from kettle.tools.arguments import (
    BadArguments,
    KernelArguments,
    parse_arguments,
    validate_arguments,
)
from kettle.tools.table import TOOLS, call_tool, select_tools
from kettle.tools.workbench import Workbench


@pytest.fixture
def use(executor):
    workbench = Workbench(Grader(executor), PROBLEM, Settings())
    return lambda name, arguments: asyncio.run(call_tool(workbench, name, arguments))


def test_sets_and_names_mix_and_submit_is_always_there():
    assert select_tools("single") == ("submit_kernel",)
    assert select_tools("compile_kernel") == ("compile_kernel", "submit_kernel")
    assert select_tools("one_shot") == ()
    assert select_tools("profile_kernel, default")[-2:] == ("profile_kernel", "submit_kernel")
    assert select_tools("all") == tuple(TOOLS)
    assert "sanitize_kernel" not in select_tools("all", on_gpu=False)
    assert "sanitize_kernel" in select_tools("sanitize_kernel", on_gpu=False)
    with pytest.raises(UsageError, match="Sets: single, default, all"):
        select_tools("all,")


def test_each_schema_is_a_closed_object_with_no_references():
    for tool in TOOLS.values():
        schema = tool.spec().parameters
        assert (schema["type"], schema["additionalProperties"]) == ("object", False)
        assert "$ref" not in json.dumps(schema)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "`kernel_code` is missing"),
        ({"kernel_code": 5}, "should be a valid string"),
        ({"kernel_code": " \n"}, "is missing or empty"),
        ({"kernel_code": "x = 1", "fast": True}, "`fast` is not a known name"),
        ({"kernel_id": "k7"}, "no kernel 'k7'"),
        ({"kernel_id": "k1", "kernel_code": "x = 1"}, "both given"),
        ({"kernel_code": "x = 1", "edits": "x"}, "`edits` should be a list"),
        ({"kernel_code": "x = 1", "edits": [{"search": "y", "replace": ""}]}, "not in the file"),
        ({"kernel_code": "aaa", "edits": [{"search": "aa", "replace": ""}]}, "more than once"),
        ({"kernel_code": "x = 1", "edits": [{"search": "", "replace": "y"}]}, "more than once"),
        ({"kernel_code": "x = 1", "edits": [{"search": "x = 1", "replace": ""}]}, "leave it empty"),
        ('["x = 1"]', "must be a JSON object"),
        ('{"kernel_code": "\\ud800"}', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_arguments_run_nothing_and_say_how_to_mend_them(use, arguments, words):
    result = use("submit_kernel", arguments)

    assert (result.ok, result.outcome, result.solution) == (False, None, None)
    assert words in result.text and '{"kernel_code": ...}' in result.text


def test_a_kernel_is_named_by_its_id_and_edited_in_order(use):
    edits = [{"search": "1", "replace": "2 + 3"}, {"search": "3", "replace": "4"}]
    first = use("static_check", {"kernel_code": "x = 1", "kernel_id": None, "edits": None})
    edited = use("static_check", {"kernel_id": "k1", "edits": edits, "kernel_code": ""})
    again = use("compile_kernel", {"kernel_code": "x = 1"})

    assert [each.kernel_id for each in (first, edited, again)] == ["k1", "k2", "k1"]
    assert edited.solution == "x = 2 + 4" and edited.text.endswith("Kernel id: k2")


VALUES = st.recursive(
    st.none() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("kernel_code") | st.text(), inner),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.text() | VALUES.map(json.dumps))
def test_any_text_is_read_as_written_or_refused_in_few_words(text):
    try:
        given = validate_arguments(KernelArguments, parse_arguments(text))
    except BadArguments as error:
        assert len(str(error)) < 500
    else:
        assert given.kernel_code == (json.loads(text.strip() or "{}").get("kernel_code") or "")


def test_specs_answer_while_the_judge_is_busy(executor):
    workbench = Workbench(Grader(executor), PROBLEM, Settings())

    async def ask_meanwhile():
        await executor.machine()
        slow = {"kernel_code": "import time\ntime.sleep(600)"}
        busy = asyncio.create_task(call_tool(workbench, "compile_kernel", slow))
        await asyncio.sleep(0.5)
        async with asyncio.timeout(5):
            specs = await call_tool(workbench, "get_gpu_specs", {})
        assert busy.cancel()
        return specs

    specs = asyncio.run(ask_meanwhile())
    assert specs.ok and "no GPU is in use" in specs.text and "torch" in specs.text


def test_the_static_check_fails_on_an_error_and_names_its_line(use):
    result = use("static_check", {"kernel_code": "import torch\nclass ModelNew(:\n"})

    assert not result.ok and result.text.startswith("line 2: error")


def test_a_wrong_answer_compiles_and_fails_the_check(use):
    wrong = {"kernel_code": WRONG}
    compiled, checked = use("compile_kernel", wrong), use("run_correctness", wrong)

    assert compiled.ok and "not checked" in compiled.text
    assert not checked.ok and checked.text.startswith("incorrect (")
