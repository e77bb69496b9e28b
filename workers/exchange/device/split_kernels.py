"""`splitting.split_in_python` for the exact format, as Triton kernels.

The peers, their addresses and the routes are all read from the device, so a recorded split follows any change of them.
Only the first `real_rows` rows are sent. Any others repeat the last of those, and share its outputs.
"""

import triton
import triton.language as tl

from moesaic.workers.exchange.protocol import payloads

_ALIGNMENT = tl.constexpr(payloads.ALIGNMENT)
_CHUNK = tl.constexpr(128)


@triton.jit
def request_rows(request: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr, ELEMENT: tl.constexpr) -> tl.tensor:
    """Where the rows begin in a request of that many, whose address is an integer."""
    address = request + tl.cdiv(rows * (TOP_K * 4), _ALIGNMENT) * _ALIGNMENT
    return tl.multiple_of(address.to(tl.pointer_type(ELEMENT)), 16)


@triton.jit
def copy_row(source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    tl.store(target + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["peer_of", "real_rows"])
def place_pairs(
    ids: tl.tensor,
    peer_of: tl.tensor,
    requests: tl.tensor,
    peers: tl.tensor,
    real_rows: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    """For each peer: write its request's ids, its `counts`, and the `order` of its pairs' outputs.

    Of a token's pairs with one peer, the first gets the token's row in that request in `places`, and the others -1.
    """
    tokens = tl.minimum(tokens, tl.load(real_rows))
    ranks = tl.arange(0, PADDED_K)[None, :]
    for peer in range(tl.program_id(0), tl.load(peers), tl.num_programs(0)):
        before = 0
        for first in range(0, tokens * TOP_K, _CHUNK * PADDED_K):
            some = first + tl.arange(0, _CHUNK * PADDED_K)
            owners = tl.load(peer_of + tl.load(ids + some, some < tokens * TOP_K, 0))
            before += tl.sum(((some < tokens * TOP_K) & (owners < peer)).to(tl.int32), 0)

        request = tl.load(requests + peer).to(tl.pointer_type(tl.int32))
        rows = 0
        pairs = 0
        for first in range(0, tokens, _CHUNK):
            own = first + tl.arange(0, _CHUNK)[:, None]
            offsets, exists = own * TOP_K + ranks, (own < tokens) & (ranks < TOP_K)
            chosen = tl.load(ids + offsets, exists, 0)
            served = exists & (tl.load(peer_of + chosen) == peer)
            within = tl.cumsum(served.to(tl.int32), 1)
            of_token = tl.sum(served.to(tl.int32), 1)
            is_sent = (of_token > 0).to(tl.int32)
            row = (rows + tl.cumsum(is_sent, 0) - 1)[:, None]
            tl.store(request + row * TOP_K + ranks, tl.where(served, chosen, -1), exists & (of_token > 0)[:, None])
            earlier = before + pairs + tl.cumsum(of_token, 0) - of_token
            tl.store(order + offsets, earlier[:, None] + within - 1, served)
            tl.store(places + offsets, tl.where(within == 1, row, -1), served)
            rows += tl.sum(is_sent, 0)
            pairs += tl.sum(of_token, 0)
        tl.store(counts + 2 * peer, rows)
        tl.store(counts + 2 * peer + 1, pairs)


@triton.jit(do_not_specialize_on_alignment=["peer_of", "real_rows"])
def write_requests(
    rows: tl.tensor,
    ids: tl.tensor,
    peer_of: tl.tensor,
    requests: tl.tensor,
    real_rows: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Copy each row into the requests that have a place for it. The grid is (token, rank among its experts)."""
    token, rank = tl.program_id(0), tl.program_id(1)
    pair, last = token * TOP_K + rank, tl.load(real_rows) - 1
    if token > last:
        tl.store(order + pair, tl.load(order + last * TOP_K + rank))
    elif tl.load(places + pair) >= 0:
        peer = tl.load(peer_of + tl.load(ids + pair))
        target = request_rows(tl.load(requests + peer), tl.load(counts + 2 * peer), TOP_K, rows.dtype.element_ty)
        target += tl.load(places + pair).to(tl.int64) * WIDTH
        copy_row(rows + token.to(tl.int64) * WIDTH, target, WIDTH, PADDED_WIDTH)
