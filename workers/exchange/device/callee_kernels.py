"""An expert worker's kernels around a pass on `ipc` links. `picking` describes `inboxes`, `links` and `state`."""

import triton
import triton.language as tl

from moesaic.workers.exchange.device import picking, words
from moesaic.workers.exchange.device.split_kernels import copy_row, request_rows

_CHUNK = tl.constexpr(64)


@triton.jit
def _inbox(inboxes: tl.tensor, links: tl.tensor, link: tl.tensor) -> tl.tensor:
    slot = tl.load(links + link * picking.LINK_COLUMNS + picking.SLOT)
    return inboxes + (link * picking.SLOTS + slot) * picking.INBOX_COLUMNS


@triton.jit(do_not_specialize=["link_count"])
def gather(
    inboxes: tl.tensor,
    links: tl.tensor,
    state: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    link_count: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Copy the pass's requests to `ids` and `rows`, end to end."""
    if tl.load(state + picking.STOP) != picking.RUNNING:
        return
    for link in range(link_count):
        own = links + link * picking.LINK_COLUMNS
        word, start = tl.load(own + picking.WORD), tl.load(own + picking.FIRST_ROW).to(tl.int32)
        count, inbox = words.rows_of(word), _inbox(inboxes, links, link)
        if words.first_own_row(start) < count:
            # The word differs only if its caller has given this worker up.
            is_current = words.acquire(words.letter_at(tl.load(inbox + picking.CALLERS_LETTER))) == word
            request = tl.load(inbox + picking.REQUEST)
            source = request_rows(request, count, TOP_K, rows.dtype.element_ty)
            for index in range(words.first_own_row(start), tl.where(is_current, count, 0), tl.num_programs(0)):
                row = tl.cast(index, tl.int64)
                copy_row(request.to(ids.dtype) + row * TOP_K, ids + (start + row) * TOP_K, TOP_K, PADDED_K)
                copy_row(source + row * WIDTH, rows + (start + row) * WIDTH, WIDTH, PADDED_WIDTH)


@triton.jit
def check(
    links: tl.tensor,
    state: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:
    """Program n leaves the pass to the host if link n's call has wrong ids, or names an expert that is not in memory.

    It reads the copy of the ids, since a caller that has given this worker up may be writing new ones.
    """
    own = links + tl.program_id(0) * picking.LINK_COLUMNS
    word = tl.load(own + picking.WORD)
    slot_table = tl.load(state + picking.SLOT_TABLE)
    ranks = tl.arange(0, PADDED_K)
    pairs = 0
    faults = 0
    for first in range(0, words.rows_of(word), _CHUNK):
        rows = first + tl.arange(0, _CHUNK)[:, None]
        exists = (rows < words.rows_of(word)) & (ranks[None, :] < TOP_K)
        chosen = tl.load(ids + (tl.load(own + picking.FIRST_ROW) + rows) * TOP_K + ranks[None, :], exists, -1)
        is_known = (chosen >= 0) & (chosen < EXPERTS) & (slot_table != 0)
        is_held = tl.load(slot_table.to(tl.pointer_type(tl.int32)) + chosen, is_known, -1) >= 0
        is_twice = tl.sum((chosen[:, :, None] == chosen[:, None, :]).to(tl.int32), 2) > 1
        faults += tl.sum(((chosen != -1) & (is_twice | ~is_held)).to(tl.int32))
        pairs += tl.sum((chosen >= 0).to(tl.int32))
    if faults > 0 or pairs != words.pairs_of(word):
        tl.store(state + picking.TOKENS, 0)
        tl.store(state + picking.PAIRS, 0)
        tl.store(state + picking.STOP, picking.NEEDS_HOST)


@triton.jit(do_not_specialize=["link_count"])
def scatter(
    inboxes: tl.tensor,
    links: tl.tensor,
    state: tl.tensor,
    ids: tl.tensor,
    outputs: tl.tensor,
    load: tl.tensor,
    link_count: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Copy the pass's outputs to the replies. If the device has computed them, count each expert's rows in `load`."""
    if tl.load(state + picking.STOP) != picking.RUNNING:
        return
    for link in range(link_count):
        own = links + link * picking.LINK_COLUMNS
        count, start = words.pairs_of(tl.load(own + picking.WORD)), tl.load(own + picking.FIRST_PAIR).to(tl.int32)
        reply = tl.multiple_of(tl.load(_inbox(inboxes, links, link) + picking.REPLY).to(outputs.dtype), 16)
        for index in range(words.first_own_row(start), count, tl.num_programs(0)):
            row = tl.cast(index, tl.int64)
            copy_row(outputs + (start + row) * WIDTH, reply + row * WIDTH, WIDTH, PADDED_WIDTH)
    end = tl.load(state + picking.TOKENS).to(tl.int32) * TOP_K
    for first in range(tl.program_id(0) * 256, end, tl.num_programs(0) * 256):
        chosen = tl.load(ids + first + tl.arange(0, 256), first + tl.arange(0, 256) < end, -1)
        tl.atomic_add(load + tl.load(state + picking.LAYER) * EXPERTS + chosen, 1, chosen >= 0, sem="relaxed")


@triton.jit
def publish(inboxes: tl.tensor, links: tl.tensor, state: tl.tensor, LAYERS: tl.constexpr) -> None:
    """Answer the pass's calls, and note what the next choice needs to know of it. It must run as one warp."""
    if tl.load(state + picking.STOP) != picking.RUNNING:
        return
    every = tl.arange(0, picking.MOST_LINKS)
    own = links + every * picking.LINK_COLUMNS
    word = tl.load(own + picking.WORD)
    letters = words.letter_at(tl.load(_inbox(inboxes, links, every) + picking.OWN_LETTER))
    tl.atomic_xchg(letters, word, word != 0, sem="release", scope="sys")

    now = words.now_ns()
    pass_ns, usual_ns = now - tl.load(state + picking.STARTED_AT), tl.load(state + picking.USUAL_PASS_NS)
    if tl.max(words.pairs_of(word), 0) < tl.load(state + picking.LARGE_CALL_PAIRS):
        tl.store(state + picking.USUAL_PASS_NS, tl.where(usual_ns == 0, pass_ns, usual_ns + (pass_ns - usual_ns) // 10))
        tl.store(own + picking.SERVED_AT, now, word != 0)
        tl.store(own + picking.NEXT_LAYER, (words.layer_of(word) + 1) % LAYERS, word != 0)
    tl.store(state + picking.ENDED_AT, now)
    if tl.load(state + picking.TOKENS) > 0:  # the host counts its own passes
        tl.store(state + picking.BUSY_NS, tl.load(state + picking.BUSY_NS) + pass_ns)
