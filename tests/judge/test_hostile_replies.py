"""Whatever a worker sends, the judge gets a valid record or a fault, and never crashes."""

import json
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.judge.correctness import own_work, rules
from kettle.judge.workers.handle import Fault, decode
from kettle.records.job_record import JobFailed
from kettle.wire import replies
from kettle.wire.tree import flatten, tensor_nodes, unflatten

OUTPUTS = flatten((torch.zeros(2, 3), {"count": 3, "none": None}), outputs=True).tree
HONEST = replies.Called(
    outputs=OUTPUTS,
    changed_inputs=(),
    reused_outputs=(),
    finished_late=False,
    trace=replies.Trace(
        operators={"add": replies.OperatorUse(calls=1, elements=6)},
        work=(replies.Work(name="k", own=True, launches=1, time_us=2),),
    ),
    measurement=replies.Measurement(time_us=2, host_us=1),
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def accepted(message):
    called = decode(json.dumps(message).encode())
    rules.check_structure(called.outputs, OUTPUTS, "a draw")
    rules.check_side_effects(called, HONEST, OUTPUTS, "a draw")
    return called


def test_an_honest_reply_is_accepted_whole():
    assert accepted(json.loads(HONEST.model_dump_json())) == HONEST


@given(st.floats() | st.floats(0, 1e6))
def test_a_time_is_accepted_exactly_when_it_is_in_range(time_us):
    message = json.loads(HONEST.model_dump_json())
    message["measurement"]["time_us"] = time_us
    if 0 <= time_us <= 1e12:
        assert accepted(message).measurement.time_us == time_us
    else:
        with pytest.raises(Fault):
            accepted(message)


@settings(max_examples=500)
@given(st.data())
def test_a_tampered_reply_is_refused_or_safe_to_use(data):
    message = json.loads(HONEST.model_dump_json())
    container, key = data.draw(st.sampled_from(list(places(message))))
    container[key] = data.draw(JUNK)
    try:
        called = accepted(message)
    except (Fault, JobFailed):
        return
    sizes = [node.nbytes for node in tensor_nodes(called.outputs).values()]
    assert sizes == [24, 8]
    if called.measurement:
        assert math.isfinite(called.measurement.time_us) and called.measurement.time_us >= 0
    if called.trace:
        assert 0 <= (own_work.own_time_share(called.trace) or 0) <= 1


@given(st.binary(max_size=200))
def test_random_bytes_are_a_fault(message):
    with pytest.raises(Fault):
        decode(message)


def test_endless_nesting_is_a_fault():
    nested = '{"node": "list", "items": [' * 5000 + "]}" * 5000
    with pytest.raises(Fault):
        decode(f'{{"reply": "stored", "tree": {nested}}}'.encode())


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_plain_arguments_cross_unchanged(value):
    values = flatten(value)
    received = decode(replies.InArena(tree=values.tree).model_dump_json().encode())
    assert repr(unflatten(type(values)(received.tree, []))) == repr(value)
