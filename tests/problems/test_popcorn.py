from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.worker.programs.popcorn import Popcorn

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
seeds = st.integers(0, 2**63)
modes = st.sampled_from([None, "large_band", "awkward", "wide"])

BUILDERS = {
    "make_csr_graph": (40, 5, 32),
    "make_csr_graph_with_edge_weights": (40, 5, 32),
    "make_csr_degree_normalized_graph": (40, 5, 32),
    "make_csr_multihead_spmm_graph": (40, 5, 8, 32),
    "make_csr_scalar_edge_scores": (40, 5),
    "make_csr_multihead_edge_scores": (40, 5, 8),
    "make_csr_fused_attention_value_graph": (40, 5, 32),
    "moe_dispatch_inputs": (100, 32, 8),
    "moe_combine_inputs": (100, 32, 4),
}


def draw(seed, nominal=False):
    popcorn = Popcorn()
    popcorn.begin_draw(seed, nominal=nominal)
    return popcorn


def seen(ask):
    return {ask(draw(seed)) for seed in range(300)}


def shapes(inputs):
    return [(x.shape, x.dtype) if torch.is_tensor(x) else x for x in inputs]


def test_jitter_covers_its_range_with_both_ends():
    assert seen(lambda p: p.jitter_int(4)) == {3, 4}
    assert seen(lambda p: p.jitter_int(32, align=8)) == {24, 32}
    assert seen(lambda p: p.jitter_int(2, align=8)) == {8}
    assert seen(lambda p: p.jitter_int(2, minimum=5)) == {5}
    assert seen(lambda p: p.jitter_int(4, min_ratio=0.5, max_ratio=1.5)) == {2, 3, 4, 5, 6}


@quick
@given(seeds, st.lists(st.integers(1, 10**9), min_size=1), st.integers(1, 64))
def test_a_nominal_size_has_one_value_in_a_draw(seed, sizes, align):
    popcorn = draw(seed)
    first = {size: popcorn.jitter_int(size, align=align) for size in sizes}
    for size in reversed(sizes):
        assert popcorn.jitter_int(size, align=align) == first[size]
        assert first[size] % align == 0
        assert 0.85 * size - align <= first[size] <= max(align, 1.15 * size)


def test_a_new_draw_forgets_the_last_one():
    popcorn = draw(1)
    before = popcorn.jitter_int(10**6)
    popcorn.begin_draw(2, nominal=False)
    assert popcorn.jitter_int(10**6) == draw(2).jitter_int(10**6) != before


@pytest.mark.parametrize("popcorn", [Popcorn(), draw(7, nominal=True)])
def test_a_nominal_draw_changes_no_size(popcorn):
    assert popcorn.jitter_int(30, align=8) == 30
    assert popcorn.trial_dim(30, "seq_len", mode="awkward") == 30
    assert popcorn.trial_dim(30, mode=popcorn.sample_input_mode()) == 30
    assert popcorn.make_csr_multihead_spmm_graph(30, 4, 3, 24)[-1].shape == (30, 3, 24)


def test_modes_come_in_their_shares():
    counts = Counter(draw(seed).sample_input_mode() for seed in range(3000))
    assert counts == pytest.approx({"large_band": 1800, "awkward": 900, "wide": 300}, rel=0.15)


def test_each_mode_has_its_own_sizes():
    assert seen(lambda p: p.trial_dim(20, mode="large_band")) == set(range(18, 23))
    assert seen(lambda p: p.trial_dim(20, mode="wide")) == set(range(16, 25))
    assert seen(lambda p: p.trial_dim(20, "batch_size", mode="awkward")) == {21}
    assert seen(lambda p: p.trial_dim(21, "seq_len", mode="awkward")) == {23}
    assert seen(lambda p: p.trial_dim(20, "in_channels", mode="awkward")) == {21, 22, 23}
    assert seen(lambda p: p.trial_dim(20, "num_heads", mode="awkward")) == {20}
    with pytest.raises(ValueError, match="not 'narrow'"):
        Popcorn().trial_dim(20, mode="narrow")


@pytest.mark.parametrize("builder", BUILDERS)
@settings(quick, max_examples=10)
@given(seed=seeds, mode=modes)
def test_the_shape_seed_fixes_shapes_and_leaves_values_free(builder, seed, mode):
    def build(device="cpu"):
        with torch.device(device):
            return getattr(draw(seed), builder)(*BUILDERS[builder], mode=mode)

    first, second, on_meta = build(), build(), build("meta")
    assert shapes(first) == shapes(second) == shapes(on_meta)
    assert not torch.equal(first[0], second[0])
    assert all(x.is_meta for x in on_meta if torch.is_tensor(x))
    assert {x.dtype for x in first if torch.is_tensor(x)} == {torch.int32, torch.float32}


@pytest.mark.parametrize("builder", BUILDERS)
def test_nominal_draws_have_one_shape_and_others_vary(builder):
    def count(nominal):
        built = (getattr(draw(seed, nominal), builder)(*BUILDERS[builder]) for seed in range(5))
        return len({tuple(shapes(inputs)) for inputs in built})

    assert count(nominal=True) == 1 < count(nominal=False)


@quick
@given(seeds, modes, st.integers(1, 60), st.integers(1, 30))
def test_a_graph_is_well_formed(seed, mode, nodes, degree):
    graph = draw(seed).make_csr_degree_normalized_graph(nodes, degree, 40, mode=mode)
    row_ptr, col, features, counts = graph
    assert (row_ptr[0], row_ptr[-1], len(row_ptr)) == (0, len(col), len(features) + 1)
    assert all(d >= 1 and abs(d - degree) <= 8 for d in row_ptr.diff().tolist())
    assert counts.tolist() == [col.tolist().count(node) + 1 for node in range(len(features))]
    assert features.shape[1] % 8 == 0


@quick
@given(seeds)
def test_edge_values_match_the_edges_and_heads(seed):
    _, col, weights, features = draw(seed).make_csr_multihead_spmm_graph(20, 4, 8, 32)
    assert weights.shape == (len(col), features.shape[1])
    assert features.shape[1] in (4, 8, 16) and features.shape[2] in (16, 32, 64)
    row_ptr, scores = draw(seed).make_csr_multihead_edge_scores(20, 4, 8)
    assert len(scores) == row_ptr[-1]
    fixed = draw(seed).make_csr_graph(20, 4, 30, jitter_nodes=False, jitter_feat=False)
    assert fixed[2].shape == (20, 30)


@quick
@given(seeds, modes, st.integers(1, 80), st.integers(1, 12))
def test_dispatch_slots_are_the_order_of_arrival(seed, mode, tokens, experts):
    hidden, expert, slot, offsets = draw(seed).moe_dispatch_inputs(tokens, 16, experts, mode=mode)
    chosen = expert.tolist()
    assert slot.tolist() == [chosen[:token].count(e) for token, e in enumerate(chosen)]
    assert sorted((offsets[expert] + slot).tolist()) == list(range(len(hidden)))


@quick
@given(seeds, modes, st.integers(1, 80), st.integers(1, 6))
def test_each_tokens_gates_sum_to_one(seed, mode, tokens, fanout):
    hidden, token_ids, gates, count = draw(seed).moe_combine_inputs(tokens, 16, fanout, mode=mode)
    assert type(count) is int and len(hidden) == len(gates)
    assert torch.allclose(torch.zeros(count).index_add(0, token_ids, gates), torch.ones(count))
