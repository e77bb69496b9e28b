"""Hyper-connections and their gates on every kernel set: against float64, and each token alone and in company."""

import pytest
import torch

from moesaic.workers.kernels.formats import Routing
from moesaic.workers.kernels.hyper.reference import Connection, HyperOperations
from tests.workers.kernels.sparse.sequences import assert_close

TOKENS, WIDTH = 19, 80
ROUTING = Routing(3, scale=1.5)


@pytest.fixture
def hyper(kernels):
    return kernels.extension(HyperOperations)


def random_connection(outputs):
    vectors = torch.randn(outputs), torch.randn(outputs), torch.randn(WIDTH)
    return Connection(torch.randn(outputs, 4 * WIDTH) / 9, *vectors, norm_eps=0.1, eps=0.01, rounds=3)


@pytest.mark.parametrize("outputs", [4, 24])
def test_streams_are_read_in_shares(hyper, dtype, outputs):
    streams, connection = torch.randn(TOKENS, 4, WIDTH), random_connection(outputs)
    rows, mixing = hyper.read_streams(streams, connection)
    normed = torch.rms_norm(streams.flatten(1).double(), [4 * WIDTH], eps=0.1)
    logits = normed @ connection.matrix.double().T * connection.scales + connection.biases
    collapsed = torch.einsum("ts,tsw->tw", logits[:, :4].sigmoid() + 0.01, streams.double())
    assert_close(rows, torch.rms_norm(collapsed, [WIDTH], connection.norm.double(), 0.1), dtype)
    alone_rows, alone_mixing = hyper.read_streams(streams[17:18], connection)
    assert torch.equal(alone_rows, rows[17:18])
    if outputs == 4:
        assert mixing is None
        return
    square = logits[:, 8:].view(-1, 4, 4).softmax(2) + 0.01
    for axis in (1, 2, 1, 2, 1):
        square /= square.sum(axis, keepdim=True) + 0.01
    assert_close(mixing, torch.cat([2 * logits[:, 4:8].sigmoid(), square.flatten(1)], dim=1), torch.float32)
    assert torch.equal(alone_mixing, mixing[17:18])


@pytest.mark.parametrize("count", [1, 2])
def test_streams_are_opened_and_written(hyper, count):
    embedded, results, mixing = torch.randn(5, WIDTH), torch.randn(count, 5, WIDTH), torch.randn(5, 20)
    streams = hyper.open_streams(embedded)
    assert all(torch.equal(own, embedded) for own in streams.unbind(1))
    before = streams.normal_().clone()
    hyper.write_streams(streams, mixing, tuple(results))
    expected = mixing[:, :4, None] * results.sum(0)[:, None] + mixing[:, 4:].view(5, 4, 4).mT @ before
    assert_close(streams, expected, torch.float32)
    hyper.write_streams(before[3:4], mixing[3:4], tuple(results[:, 3:4]))
    assert torch.equal(before[3], streams[3])


def test_experts_are_picked_by_merit_and_weighted_by_score(hyper):
    logits, bias = torch.randn(TOKENS, 21) * 3, torch.randint(2, (21,)) / 2
    logits[0], logits[1], logits[2] = 0.5, logits[1] - 22, logits[2] + 100  # ties, and both ends of the softplus
    no_ids = torch.empty(0, dtype=torch.int32)
    ids, weights = hyper.route(logits, ROUTING, bias, None, no_ids)
    scores = logits.double().exp().log1p().sqrt()
    assert torch.equal(ids.long(), (scores + bias).sort(descending=True, stable=True).indices[:, :3])
    picked = scores.gather(1, ids.long())
    assert_close(weights, 1.5 * picked / picked.sum(1, keepdim=True), torch.float32)
    assert torch.equal(hyper.route(logits[5:6], ROUTING, bias, None, no_ids)[1], weights[5:6])
    [lost], _ = hyper.route(torch.full((1, 21), torch.nan), ROUTING, bias, None, no_ids)
    assert len(set(lost.tolist()) & set(range(21))) == 3


def test_a_table_decides_the_experts_by_token_id(hyper):
    logits, token_ids = torch.randn(TOKENS, 21), torch.randint(50, (TOKENS,), dtype=torch.int32)
    counts = torch.tensor([[1, 1, 1], [2, 0, 1]]).repeat(25, 1)
    table = torch.stack([torch.rand(50, 21).argsort(1)[:, :3], counts], dim=1).int()
    ids, weights = hyper.route(logits, ROUTING, None, table, token_ids)
    assert torch.equal(ids, table[token_ids, 0])
    picked = logits.double().exp().log1p().sqrt().gather(1, ids.long()) * counts[token_ids]
    assert_close(weights, 1.5 * picked / picked.sum(1, keepdim=True), torch.float32)
