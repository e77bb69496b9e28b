"""The attention worker's kernels on `ipc` links.

`table` has a row for each peer, for one micro-batch. `counts` has each peer's numbers of rows and pairs.
"""

import triton
import triton.language as tl

from moesaic.workers.exchange.device import words
from moesaic.workers.exchange.device.split_kernels import copy_row

# A row of the table has these addresses. All are 0 for a peer that another kind of link serves.
OWN_LETTER, PEERS_LETTER, REPLY, IS_LOST, COLUMNS = map(tl.constexpr, range(5))


@triton.jit(do_not_specialize=["layer"])
def put(table: tl.tensor, peers: tl.tensor, counts: tl.tensor, waited_at: tl.tensor, layer: tl.tensor) -> None:
    """Announce the requests that the split has written. `waited_at` is when the last wait ended."""
    for peer in range(tl.program_id(0), tl.load(peers), tl.num_programs(0)):
        address, pairs = tl.load(table + peer * COLUMNS + OWN_LETTER), tl.load(counts + 2 * peer + 1)
        if address != 0 and pairs > 0:
            letter = words.letter_at(address)
            if layer > 0:  # the time before layer 0 includes the work between steps
                tl.store(letter + 1, words.now_ns() - tl.load(waited_at))
            words.release(letter, words.next_word(tl.load(letter), layer, tl.load(counts + 2 * peer), pairs))


@triton.jit
def wait(table: tl.tensor, peers: tl.tensor) -> None:
    """Return once each peer has answered or is lost. The calls to the others go on, so they never notice a loss."""
    for peer in range(tl.program_id(0), tl.load(peers), tl.num_programs(0)):
        row = table + peer * COLUMNS
        if tl.load(row + OWN_LETTER) != 0:
            word = tl.load(words.letter_at(tl.load(row + OWN_LETTER)))
            answer = words.letter_at(tl.load(row + PEERS_LETTER))
            is_lost = tl.load(row + IS_LOST).to(tl.pointer_type(tl.int32))
            is_open = words.acquire(answer) != word
            while is_open:
                is_open = (words.acquire(answer) != word) & (tl.load(is_lost, volatile=True) == 0)


@triton.jit
def collect(
    table: tl.tensor,
    peers: tl.tensor,
    counts: tl.tensor,
    outputs: tl.tensor,
    waited_at: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Copy the replies to `outputs`, end to end. A lost peer's are rubbish, and the host then runs the step again."""
    start = 0
    for peer in range(tl.load(peers)):
        address, pairs = tl.load(table + peer * COLUMNS + REPLY), tl.load(counts + 2 * peer + 1)
        if address != 0:
            reply = tl.multiple_of(address.to(outputs.dtype), 16)
            for own in range(words.first_own_row(start), pairs, tl.num_programs(0)):
                row = tl.cast(own, tl.int64)
                copy_row(reply + row * WIDTH, outputs + (start + row) * WIDTH, WIDTH, PADDED_WIDTH)
        start += pairs
    if tl.program_id(0) == 0:
        tl.store(waited_at, words.now_ns())
