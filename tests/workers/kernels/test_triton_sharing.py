"""How Triton's programs share out the work changes no bit: not the tiles, the size of the GPU or its scratch memory."""

import pytest
import torch

from moesaic.workers.kernels.formats import ExpertFormat, Heads
from moesaic.workers.kernels.gpu import launch_attention, spans
from moesaic.workers.kernels.gpu.tiles import SPAN_TOKENS, Tile
from moesaic.workers.kernels.interface import Paging
from tests.support.triton import HALF, FromHost, triton_kernels
from tests.workers.kernels.operations import MIXED, expert_table, random_experts, random_ids, run_experts

pytestmark = pytest.mark.slow


def sized(processors):
    kernels = triton_kernels(HALF)
    kernels.tiles.gpu = kernels.tiles.gpu._replace(processors=processors)
    return kernels


def decode_step(lengths, table_width, device):
    """One token of each sequence. All read the same blocks."""
    count = len(lengths)
    positions, counting = torch.tensor(lengths) - 1, torch.arange(count + 1)
    tables = (torch.arange(table_width) % 256).repeat(count, 1)
    return Paging(*(own.int().to(device) for own in (positions, positions, counting, counting[:-1], tables)))


@pytest.mark.parametrize(
    "heads",
    [Heads(4, 2, 16), Heads(2, 1, 16, window=1100), Heads(3, 1, 16, window=-1)],
    ids=["full", "window", "latent"],
)
def test_triton_attention_has_the_same_bits_however_its_spans_are_shared(monkeypatch, heads):
    torch.manual_seed(0)
    lengths, results, items = [2100, 40, 1030], [], []
    queries, rotated = torch.randn(3, heads.query_heads, 16).to(HALF), torch.randn(3, heads.query_heads, 4).to(HALF)
    cache = torch.randn(256, *((16, 20) if heads.window < 0 else (heads.kv_heads, 2, 16, 16))).to(HALF)
    slot_bytes = heads.kv_heads * 64 * 20 * 4
    for processors, slots in [(16, 0), (16, 5), (2, 100), (16, 100)]:
        monkeypatch.setattr(launch_attention, "_SHARED_SLOTS_BYTES", slots * slot_bytes)
        monkeypatch.setattr(launch_attention, "_PROGRAMS_PER_PROCESSOR", 1)
        kernels = sized(processors)
        paging, own = (
            decode_step(lengths, 140, kernels.device),
            [t.to(kernels.device) for t in (queries, rotated, cache)],
        )
        if heads.window < 0:
            results.append(kernels.attend_latent(*own[:2], 0.3, paging, own[2]))
        else:
            results.append(kernels.attend(own[0].flatten(1), heads, 0.3, paging, own[2], own[2][0, 0, 0, 0].float()))
        [work] = paging.derived.values()
        items.append(int(work.totals[0]))
    assert all(torch.equal(result, results[0]) for result in results)
    assert items[0] < items[1] < items[3] > items[2]


def test_triton_lists_each_span_once_and_plans_nothing_for_the_longest_possible_sequence():
    kernels, lengths = sized(8), [160_000, 1, 513, 70_000]
    tile, works = Tile(64, 64, 4, 2), []
    for table_width in (10_000, 100_000):
        paging = decode_step(lengths, table_width, kernels.device)
        works.append(launch_attention._list_work(paging, Heads(128, 1, 16), tile, 64 * 516, 132))
    assert [own.items.shape for own in works] == [works[0].items.shape] * 2
    listed = works[0].items[: works[0].totals[0]].tolist()
    field = {name: getattr(spans, name).value for name in ("TABLE", "FIRST_ROW", "FIRST_SPAN", "END_SPAN", "SLOT")}
    covered = sorted(
        (item[field["TABLE"]], item[field["FIRST_ROW"]], span)
        for item in listed
        for span in range(item[field["FIRST_SPAN"]], item[field["END_SPAN"]])
    )
    wanted = [
        (s, row, span) for s, own in enumerate(lengths) for row in (0, 64) for span in range(-(-own // SPAN_TOKENS))
    ]
    assert covered == wanted
    assert max(item[field["END_SPAN"]] - item[field["FIRST_SPAN"]] for item in listed) <= 2
    slots = [item[field["SLOT"]] for item in listed if item[field["SLOT"]] >= 0]
    assert len(set(slots)) == len(slots) > 800
    assert max(slots) < works[0].shared_slots


def test_triton_gives_a_narrow_product_the_same_bits_in_one_program_and_in_several():
    torch.manual_seed(0)
    rows, weight, bias = torch.randn(3, 1100).to(HALF), torch.randn(20, 1100).to(HALF), torch.randn(20)
    alone, shared = (own.linear(rows, own.pack(weight, bias)) for own in (FromHost(sized(1)), FromHost(sized(132))))
    assert torch.equal(alone, shared)


@pytest.mark.parametrize("form", [ExpertFormat(150, 75), MIXED], ids=["plain", "quantized"])
def test_triton_gives_experts_the_same_bits_in_other_tiles(form):
    torch.manual_seed(0)
    usual, tuned = sized(2), sized(2)
    table = expert_table(FromHost(usual), form, random_experts(3, form, HALF))
    rows, ids = torch.randn(50, form.width).to(HALF), random_ids(50, 3, 2)
    expected = run_experts(FromHost(usual), table, rows, ids)
    tuned.tiles.tuned = {shape.name: Tile(64, 64, 4, 2) for shape in usual.tiles.used}
    assert torch.equal(run_experts(FromHost(tuned), table, rows, ids), expected)
    assert tuned.tiles.used != usual.tiles.used
