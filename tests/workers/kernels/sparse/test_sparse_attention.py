"""Sparse attention's operations on every kernel set: against float64, and each token alone and in company."""

import pytest
import torch

from moesaic.workers.kernels.sparse.arguments import Entries, HeadRule
from moesaic.workers.kernels.sparse.reference import SparseOperations
from moesaic.workers.models.layers.rope import Rope
from tests.workers.kernels.sparse.sequences import Sequences, assert_close, tokens_of

ROTATIONS = Rope(12, 300.0).table(300)


@pytest.fixture
def sparse(kernels):
    return kernels.extension(SparseOperations)


def ruled(heads, rule, position):
    heads = heads.double()
    if rule.bias is not None:
        heads = torch.layer_norm(heads, [rule.dim], rule.weight.double(), rule.bias.double(), rule.eps)
    elif rule.eps:
        heads = torch.rms_norm(heads, [rule.dim], None if rule.weight is None else rule.weight.double(), rule.eps)
    lows = rule.first_rotated + torch.arange(6) * (2 if rule.interleaved else 1)
    highs = lows + (1 if rule.interleaved else 6)
    turn = torch.complex(*ROTATIONS[position].double().chunk(2))
    turned = torch.complex(heads[..., lows], heads[..., highs]) * (turn.conj() if rule.backwards else turn)
    heads[..., lows], heads[..., highs] = turned.real, turned.imag
    return heads


@pytest.mark.parametrize("kind", ["plain", "rms", "layer norm", "backwards"])
def test_heads_are_normalized_and_rotated(sparse, dtype, kind):
    rule = {
        "plain": HeadRule(48, ROTATIONS, 0, False),
        "rms": HeadRule(48, ROTATIONS, 36, True, eps=0.1),
        "layer norm": HeadRule(48, ROTATIONS, 0, True, eps=0.1, weight=torch.randn(48), bias=torch.randn(48)),
        "backwards": HeadRule(48, ROTATIONS, 36, True, backwards=True),
    }[kind]
    source = (torch.randn(9, 5 * 48) + 0.5).to(dtype if rule.backwards else torch.float32)
    positions = torch.randint(300, (9,), dtype=torch.int32)
    out = sparse.rotate_heads(source, rule, positions)
    expected = [ruled(row.view(5, 48), rule, position) for row, position in zip(source, positions, strict=True)]
    assert_close(out, torch.stack(expected).flatten(1), dtype)
    assert torch.equal(sparse.rotate_heads(source[7:8], rule, positions[7:8]), out[7:8])


@pytest.mark.parametrize(("ratio", "groups"), [(4, 2), (3, 1), (20, 1)])
def test_a_compressed_entry_is_a_gated_mean_however_its_tokens_arrive(sparse, dtype, ratio, groups):
    sequences, biases = Sequences(43, 21), torch.randn(ratio, groups, 48)
    rule = HeadRule(48, ROTATIONS, 36, True, eps=0.1, weight=torch.randn(48))
    projected = [torch.randn(length, 2, groups, 48) for length in sequences.lengths]

    def compress(steps):
        pending, cache = sequences.cache(2 * groups * 48, torch.float32), sequences.cache(48, dtype, ratio)
        for chunks in steps:
            source = torch.cat([projected[own][start:end] for own, start, end in chunks]).flatten(1)
            pooled = sparse.pool(source, biases, Entries(sequences.paging(chunks), pending))
            sparse.store_entries(pooled, rule, Entries(sequences.paging(chunks), cache, ratio))
        assert (~cache.isnan().any(2)).sum() == 43 // ratio + 21 // ratio
        return torch.cat([cache[sequences.places(own, ratio)] for own in range(2)])

    expected = []
    for own in projected:
        for start in range(0, len(own) - ratio + 1, ratio):
            firsts = enumerate(range(start - (groups - 1) * ratio, start + 1, ratio))
            drawn = [(own[first : first + ratio, :, part].double(), part) for part, first in firsts if first >= 0]
            gates = torch.cat([tokens[:, 1] + biases[:, part] for tokens, part in drawn])
            values = torch.cat([tokens[:, 0] for tokens, _ in drawn])
            expected.append(ruled((gates.softmax(0) * values).sum(0), rule, start))
    whole = compress([[(0, 0, 43), (1, 0, 21)]])
    assert_close(whole, torch.stack(expected), dtype)
    # The third step runs twice, and the last has a token twice, as one that is padded does.
    steps = [[(1, 0, 19), (0, 0, 6)], [(0, 6, 7)], *[[(0, 7, 39), (1, 19, 20)]] * 2, [(0, 39, 40), (0, 39, 40)]]
    assert torch.equal(compress([*steps, [(0, 40, 43), (1, 20, 21)]]), whole)


def select_each_way(sparse, sequences, chunks, queries, weights, keys, covered, top_k):
    cache = sequences.filled(keys, covered)
    together = sparse.select(queries.flatten(1), weights, Entries(sequences.paging(chunks), cache, covered), top_k)
    for token, (own, position) in list(enumerate(tokens_of(chunks)))[::3]:
        alone = Entries(sequences.paging([(own, position, position + 1)]), cache, covered)
        row = sparse.select(queries[token : token + 1].flatten(1), weights[token : token + 1], alone, top_k)
        assert torch.equal(row[0], together[token])
    return together


@pytest.mark.parametrize(("heads", "dim", "covered", "top_k"), [(3, 16, 1, 37), (70, 32, 4, 5), (20, 64, 1, 300)])
def test_the_best_entries_are_selected_and_the_earliest_among_equals(sparse, dtype, heads, dim, covered, top_k):
    """Small integers make every score exact, and many equal."""
    length = 3200 if top_k > 100 else 700  # the first takes a CPU several tasks
    sequences = Sequences(length, 310)
    chunks = [(1, 1, 4), (0, length - 2, length), (1, top_k * covered - 1, top_k * covered + covered)]
    keys = [
        torch.randint(-1, 2, (40, dim))[torch.randint(40, (own // covered,))].to(dtype) for own in sequences.lengths
    ]
    queries = torch.randint(-1, 2, (len(tokens_of(chunks)), heads, dim)).to(dtype)
    weights = torch.randint(-2, 3, queries.shape[:2]).float()
    weights[4] = -weights[4].abs() * (torch.arange(heads) == 0)  # so that the best scores are zeros of either sign
    selection = select_each_way(sparse, sequences, chunks, queries, weights, keys, covered, top_k)
    for token, (own, position) in enumerate(tokens_of(chunks)):
        seen = keys[own][: (position + 1) // covered].double()
        scores = ((seen @ queries[token].double().T).relu() @ weights[token].double()).tolist()
        best = sorted(sorted(range(len(scores)), key=lambda entry: (-scores[entry], entry))[:top_k])
        assert selection[token].tolist() == sequences.rows(own, covered)[best].tolist() + [-1] * (top_k - len(best))


def test_equal_keys_tie_exactly_and_rounding_costs_only_near_ties(sparse, dtype):
    sequences, chunks, top_k = Sequences(700), [(0, 696, 700)], 50
    kinds, distinct = torch.randint(100, (700,)), torch.randn(100, 96).to(dtype)
    queries, weights = torch.randn(4, 33, 96).to(dtype), torch.randn(4, 33)
    selection = select_each_way(sparse, sequences, chunks, queries, weights, [distinct[kinds]], 1, top_k)
    for token, rows in enumerate(selection):
        seen = kinds[: 697 + token]
        scores = ((distinct.double() @ queries[token].double().T).relu() @ weights[token].double())[seen]
        is_taken = torch.isin(sequences.rows(0)[: len(seen)], rows)
        assert is_taken.sum() == top_k
        assert scores[is_taken].min() > scores[~is_taken].max() - 1e-3
        assert all(is_taken[seen == kind].int().diff().le(0).all() for kind in range(100))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_even_nans_select_entries_that_exist(sparse, dtype):
    sequences = Sequences(90)
    keys = Entries(sequences.paging([(0, 88, 90)]), sequences.filled([torch.randn(90, 16).to(dtype)]))
    weights = torch.tensor([[torch.nan] * 2, [torch.inf, -torch.inf]])
    for rows in sparse.select(torch.randn(2, 32).to(dtype), weights, keys, 20).tolist():
        assert len(set(rows) & set(sequences.rows(0).tolist())) == 20


@pytest.mark.parametrize(
    ("heads", "rank", "rotary", "window", "covered", "top_k"),
    [
        (70, 64, 32, 0, 1, 530),
        (5, 48, 8, 21, 0, 0),
        (20, 48, 0, 21, 4, 9),
        (33, 96, 0, 9, 2, 0),
        (6, 32, 0, 21, 128, 0),
    ],
    ids=["selected tokens", "window", "window and selected entries", "window and many entries", "and few entries"],
)
def test_attention_sees_its_window_and_its_entries(sparse, dtype, heads, rank, rotary, window, covered, top_k):
    lengths, chunks = (1100, 30), [(1, 0, 4), (0, 1098, 1100), (1, 28, 30)]
    near_blocks, far_blocks, tokens = Sequences(*lengths), Sequences(*lengths), tokens_of(chunks)
    near = [torch.randn(own, rank + rotary).to(dtype) for own in lengths]
    far = [torch.randn(own // (covered or 1), rank + rotary).to(dtype) for own in lengths]
    queries, sinks = (
        torch.randn(len(tokens), heads, rank + rotary).to(dtype),
        torch.randn(heads) + 2 if window else None,
    )
    counts = [(position + 1) // covered if covered else 0 for _, position in tokens]
    chosen = [torch.randperm(count)[: top_k or None].sort().values for count in counts]
    selection = torch.full((len(tokens), top_k), -1, dtype=torch.int32)
    for token, (own, _) in enumerate(tokens if top_k else ()):
        selection[token, : len(chosen[token])] = far_blocks.rows(own, covered)[chosen[token]]
    near[0][: 1099 - window] = torch.nan

    def attend(chunks, part):
        return sparse.attend(
            queries[part, :, :rank].contiguous(),
            queries[part, :, rank:].contiguous() if rotary else None,
            0.2,
            Entries(near_blocks.paging(chunks), near_blocks.filled(near), window=window) if window else None,
            Entries(far_blocks.paging(chunks), far_blocks.filled(far, covered), covered) if covered else None,
            selection[part] if top_k else None,
            sinks,
        )

    out = attend(chunks, slice(None))
    for token, (own, position) in enumerate(tokens):
        entries = far[own][chosen[token]].double()
        entries = torch.cat([near[own][: position + 1][-window:].double(), entries]) if window else entries
        weights = (queries[token].double() @ entries.T * 0.2).exp()
        totals = weights.sum(1) + (sinks.exp() if window else 0)
        assert_close(out[token], (weights @ entries[:, :rank] / totals[:, None]).flatten(), dtype)
        if token % 2:
            assert torch.equal(attend([(own, position, position + 1)], slice(token, token + 1))[0], out[token])
