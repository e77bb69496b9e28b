"""Choosing an expert worker's next pass on the device, from the calls that wait on its `ipc` links.

The rule is `experts.merge_policy`'s: while the experts are the bottleneck, callers that are ahead wait for the one that
is furthest behind, until all are at the same layer and share every pass. Each caller reports the time of its own work,
since this kernel sees no call arrive while a pass runs.
"""

import triton
import triton.language as tl

from moesaic.protos.contracts import settings
from moesaic.workers.exchange.device import words

MOST_LINKS = tl.constexpr(32)
SLOTS = tl.constexpr(settings.MAX_MICRO_BATCHES)
_NONE = tl.constexpr(1 << 30)

# `inboxes` has these for each link and slot. All are 0 where there is no link.
CALLERS_LETTER, OWN_LETTER, REQUEST, REPLY, MOST_ROWS, INBOX_COLUMNS = map(tl.constexpr, range(6))
# `links` has a row for each link. The first four describe its call in this pass, whose WORD is 0 if it has none.
WORD, SLOT, FIRST_ROW, FIRST_PAIR = map(tl.constexpr, range(4))
WAITING_SINCE = tl.constexpr(4)  # or 0 if no call waits
SERVED_AT = tl.constexpr(5)  # or 0 if no further call is expected
NEXT_LAYER = tl.constexpr(6)  # of the call that is expected
IS_BAD = tl.constexpr(7)  # whether it has sent a word that is not a valid call
LINK_COLUMNS = tl.constexpr(8)
# `state` begins with the pass's `DeviceCall`.
TOKENS, PAIRS, BLOBS, SLOT_TABLE, LAYER, STOP = map(tl.constexpr, range(6))
# The host sets these: how long to wait for any call, and `MergePolicy`'s limits. With no hold, calls are not merged.
PATIENCE_NS, LARGE_CALL_PAIRS, MAX_HOLD_NS = map(tl.constexpr, range(6, 9))
STARTED_AT, ENDED_AT, USUAL_PASS_NS, BUSY_NS, STATE_WORDS = map(tl.constexpr, range(9, 14))
# Why passes have stopped. Until the host sets STOP back to RUNNING, all kernels do nothing.
RUNNING, IDLE, INTERRUPTED, NEEDS_HOST = map(tl.constexpr, range(4))


@triton.jit(do_not_specialize=["room"])
def pick(
    inboxes: tl.tensor,
    links: tl.tensor,
    state: tl.tensor,
    tables: tl.tensor,
    interrupt: tl.tensor,
    room: tl.tensor,
    LAYERS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Wait for calls, and describe a pass of up to `room` rows in `links` and `state`. It must run as one warp.

    `tables` has the two addresses of each layer's `ExpertTable`. The host sets `interrupt` to get a turn.
    """
    if tl.load(state + STOP) != RUNNING:
        return
    own, slots = links + tl.arange(0, MOST_LINKS) * LINK_COLUMNS, tl.arange(0, SLOTS)[None, :]
    boxes = inboxes + (tl.arange(0, MOST_LINKS)[:, None] * SLOTS + slots) * INBOX_COLUMNS
    exists = tl.load(boxes + OWN_LETTER) != 0
    letters = words.letter_at(tl.load(boxes + CALLERS_LETTER))
    answered = tl.load(words.letter_at(tl.load(boxes + OWN_LETTER)), exists, 0)
    since, served_at = tl.load(own + WAITING_SINCE), tl.load(own + SERVED_AT)
    next_layer = tl.load(own + NEXT_LAYER).to(tl.int32)
    gives_up_at = words.now_ns() + tl.load(state + PATIENCE_NS)

    word, slot = tl.zeros_like(since), tl.zeros_like(next_layer)
    stop = RUNNING
    layer = -1
    while stop == RUNNING and layer < 0:
        seen = tl.load(letters, exists, 0, volatile=True)
        # A caller makes its calls in the order of layers and slots, and gets its answers in the same order.
        turns = tl.where(seen != answered, words.layer_of(seen) * SLOTS + slots, _NONE)
        is_next = (turns == tl.min(turns, 1)[:, None]) & (turns != _NONE)
        word, slot = tl.sum(tl.where(is_next, seen, 0), 1), tl.sum(tl.where(is_next, slots, 0), 1)
        waits = tl.min(turns, 1) != _NONE
        rows, pairs = words.rows_of(word), words.pairs_of(word)
        fits = (rows <= tl.sum(tl.where(is_next, tl.load(boxes + MOST_ROWS), 0), 1)) & (words.layer_of(word) < LAYERS)
        is_bad = waits & ~(fits & (pairs > 0) & (pairs <= rows * TOP_K))
        tl.store(own + IS_BAD, 1, is_bad)

        now = words.now_ns()
        since = tl.where(waits, tl.where(since == 0, now, since), 0)
        served_at = tl.where(waits | (now - served_at > tl.load(state + MAX_HOLD_NS)), 0, served_at)
        if tl.load(interrupt, volatile=True) != 0 or tl.max(is_bad.to(tl.int32), 0) > 0:
            stop = INTERRUPTED
        elif tl.max(waits.to(tl.int32), 0) > 0:
            away_ns = tl.max(tl.max(tl.load(letters + 1, is_next, 0, volatile=True), 1), 0)
            layer, served_at = _choose(state, word, since, served_at, next_layer, away_ns, now, LAYERS)
        elif now >= gives_up_at:
            stop = IDLE

    taken = (since != 0) & (words.layer_of(word) == layer)
    if tl.load(state + MAX_HOLD_NS) == 0:
        taken &= since == _earliest(since, taken)
        taken &= tl.cumsum(taken.to(tl.int32), 0) == 1
    taken &= tl.cumsum(tl.where(taken, words.rows_of(word), 0), 0) <= room
    word = tl.where(taken, word, 0)
    tl.store(own + WORD, word)
    tl.store(own + SLOT, slot)
    tl.store(own + FIRST_ROW, tl.cumsum(words.rows_of(word), 0) - words.rows_of(word))
    tl.store(own + FIRST_PAIR, tl.cumsum(words.pairs_of(word), 0) - words.pairs_of(word))
    tl.store(own + WAITING_SINCE, tl.where(taken, 0, since))
    tl.store(own + SERVED_AT, served_at)
    tl.store(state + TOKENS, tl.sum(words.rows_of(word), 0))
    tl.store(state + PAIRS, tl.sum(words.pairs_of(word), 0))
    tl.store(state + BLOBS, tl.load(tables + 2 * tl.maximum(layer, 0)))
    tl.store(state + SLOT_TABLE, tl.load(tables + 2 * tl.maximum(layer, 0) + 1))
    tl.store(state + LAYER, layer)
    tl.store(state + STARTED_AT, words.now_ns())
    tl.store(state + STOP, stop)


@triton.jit
def _earliest(times: tl.tensor, among: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(among, times, tl.max(times, 0)), 0)


@triton.jit
def _choose(
    state: tl.tensor,
    word: tl.tensor,
    since: tl.tensor,
    served_at: tl.tensor,
    next_layer: tl.tensor,
    away_ns: tl.tensor,
    now: tl.tensor,
    LAYERS: tl.constexpr,
) -> tl.tuple:
    """The layer to run, or -1 to wait. Also `served_at`, without the callers that are no longer waited for."""
    waits, is_expected = since != 0, served_at != 0
    first_since = _earliest(since, waits)
    layer = tl.min(tl.where(waits & (since == first_since), words.layer_of(word), _NONE), 0)
    # If merging saves less time than a caller's own work takes, the experts are not the bottleneck.
    saving_ns = (tl.sum((waits | is_expected).to(tl.int32), 0) - 1) * tl.load(state + USUAL_PASS_NS)
    is_small = tl.max(words.pairs_of(word), 0) < tl.load(state + LARGE_CALL_PAIRS)
    if is_small & (saving_ns > away_ns) & (now - first_since < tl.load(state + MAX_HOLD_NS)):
        # Layers repeat in a cycle. A caller is behind if it reaches the oldest call's layer within half of one.
        layers = tl.where(waits, words.layer_of(word), next_layer)
        lags = (layer - layers + LAYERS) % LAYERS
        layer = (layer - tl.max(tl.where((waits | is_expected) & (2 * lags <= LAYERS), lags, 0), 0) + LAYERS) % LAYERS
        is_late = is_expected & (layers == layer)
        if tl.max(is_late.to(tl.int32), 0) > 0:
            layer = -1
            if now >= tl.maximum(tl.load(state + ENDED_AT), first_since) + saving_ns:  # idle, or too slow to wait for
                served_at = tl.where(is_late, 0, served_at)
    return layer, served_at
