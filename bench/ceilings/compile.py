"""Compiles the main kernels for sm_90, and prints one line of JSON for each. It also runs on release 0.1.0."""

import dataclasses
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import bfloat16, int32

from bench.ceilings.inner_loops import count_step
from bench.harness.compiling import META, compile_launches
from moesaic.workers.kernels.formats import ExpertFormat, Quantization
from moesaic.workers.kernels.gpu import tiles
from moesaic.workers.kernels.gpu.kernels import TritonKernels
from moesaic.workers.kernels.interface import ExpertTable, Heads, Paging  # type: ignore[attr-defined]

_SHARED_BYTES = 227 << 10
_WIDTH, _INNER, _EXPERTS, _TOP_K = 7168, 2048, 256, 8  # DeepSeek-V3's
_TOKENS = 4096


def _new(*shape: int, dtype: torch.dtype = bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=META)


def _kernels() -> Any:
    constructor: Any = TritonKernels
    if not hasattr(tiles, "TileTable"):  # release 0.1.0
        return constructor("", bfloat16, META, _SHARED_BYTES)
    return constructor("", bfloat16, META, tiles.TileTable(tiles.Gpu(_SHARED_BYTES, 132)), rounds_to_fp8=True)


def _form(bits: int, group: int, **fields: Any) -> Quantization:
    """Without the fields that release 0.1.0 lacks, if it runs on that."""
    return Quantization(bits, group, **{name: own for name, own in fields.items() if name in Quantization._fields})


def _experts(quantization: Quantization | None, kernels: Any) -> None:
    form = ExpertFormat(_WIDTH, _INNER, quantization, quantization)
    table = ExpertTable(_new(2, kernels.expert_bytes(form), dtype=torch.uint8), _new(_EXPERTS, dtype=int32), form)
    kernels.experts(_new(_TOKENS, _WIDTH), _new(_TOKENS, _TOP_K, dtype=int32), table, _new(_TOKENS * _TOP_K, _WIDTH))


def _paging() -> Paging:
    shapes = {"positions": [_TOKENS], "slots": [_TOKENS], "starts": [2], "sequence_ids": [1]}
    names = [own.name for own in dataclasses.fields(Paging) if own.name != "derived"]
    fields: dict[str, Any] = {name: _new(*shapes.get(name, [1, 256]), dtype=int32) for name in names}
    return Paging(**fields)


def _latent(kernels: Any) -> None:
    kernels.attend_latent(_new(_TOKENS, 128, 512), _new(_TOKENS, 128, 64), 1.0, _paging(), _new(256, 16, 576))


def _grouped_query(kernels: Any) -> None:
    heads = Heads(32, 4, 128)  # Qwen3-30B-A3B's
    kernels.attend(_new(_TOKENS, 32 * 128), heads, 1.0, _paging(), _new(256, *kernels.block_shape(heads)))


CASES: dict[str, Callable[[Any], None]] = {
    "latent attention": _latent,
    "grouped-query attention": _grouped_query,
    "bfloat16 experts": partial(_experts, None),
    "FP8 experts": partial(_experts, _form(8, 128, floats=True, shared=True)),
    "int8 experts": partial(_experts, _form(8, 128, scales="bfloat16")),
    "int4 experts": partial(_experts, _form(4, 32, scales="bfloat16", zeros=True)),
    "MXFP4 experts": partial(_experts, _form(4, 32, floats=True, scales="e8m0")),
}
if "scales" in Quantization._fields:  # release 0.1.0 has no NVFP4
    CASES["NVFP4 experts"] = partial(_experts, _form(4, 16, floats=True, scales="e4m3"))


def main() -> None:
    compiled = compile_launches(90)
    for case, launch in CASES.items():
        compiled.clear()
        launch(_kernels())
        main_kernel = next(own for own in compiled.values() if own.kernel.name in ("attend", "grouped"))
        options = main_kernel.options
        if "KEYS" in options:
            step_flops = 2 * options["ROWS"] * options["KEYS"] * (2 * options["DIM"] + options["ROTARY"])
        else:
            step_flops = 2 * options["ROWS"] * options["COLUMNS"] * options["DEPTH"]
        step = count_step(main_kernel.dump("-sass"), options["num_warps"])
        figures = {"case": case, "rows": options["ROWS"], "step_flops": step_flops, "step": step}
        print(json.dumps(figures | main_kernel.describe()), flush=True)


if __name__ == "__main__":
    main()
