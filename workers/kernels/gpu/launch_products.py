"""Launching dense and grouped matrix multiplications."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, int32, int64

from moesaic.workers.kernels.formats import PLAIN, ExpertFormat, Quantization
from moesaic.workers.kernels.gpu import products
from moesaic.workers.kernels.gpu.launching import ALL_REGISTERS, UNFUSED, divide_up, padded
from moesaic.workers.kernels.gpu.tiles import Layout, Product, TileTable
from moesaic.workers.kernels.interface import DeviceCall, ExpertTable, Matrix

_BLOB_ALIGNMENT = 256
_GROUPING_CHUNK = 1024
_ADDED_COLUMNS = 256
_ORDERED_ROWS, _ORDERED_COLUMNS = 16, 256
_PROGRAMS_PER_PROCESSOR = 4  # where the host does not know how much work there is


class _Groups(NamedTuple):
    """Each expert's pairs, as `products.group_pairs` lists them."""

    members: Tensor
    counts: Tensor
    addresses: Tensor


class Multiplier:
    """The matrix multiplications of a kernel set."""

    def __init__(self, tiles: TileTable, dtype: torch.dtype, rounds_to_fp8: bool) -> None:
        self._tiles = tiles
        self._dtype = dtype
        self._rounds_to_fp8 = rounds_to_fp8
        self._few_programs = _PROGRAMS_PER_PROCESSOR * tiles.gpu.processors

    def expert_bytes(self, form: ExpertFormat) -> int:
        return divide_up(sum(form.part_bytes(self._dtype.itemsize)), _BLOB_ALIGNMENT) * _BLOB_ALIGNMENT

    def to_fp8(self, rows: Tensor, quantization: Quantization, device_count: Tensor | None = None) -> Tensor:
        count, width = rows.shape
        out = rows.new_empty((count, quantization.row_words(width)), dtype=int32)
        groups = padded(width // quantization.group)
        products.to_fp8[(min(count, 4 * self._few_programs),)](
            *(rows, out, count, device_count, width, quantization.group, groups),
            num_warps=min(max(groups * quantization.group // 1024, 1), 16),
            **UNFUSED,
        )
        return out

    def linear(self, rows: Tensor, matrix: Matrix, rounded: bool, stack_outputs: int = 0) -> Tensor:
        if matrix.parts:
            return torch.cat([self.linear(rows, part, rounded, matrix.outputs) for part in matrix.parts], dim=1)
        tokens = len(rows)
        rows = rows.view(tokens * matrix.heads, matrix.inputs)
        rows = self._as_input(rows if matrix.order is None else rows.index_select(1, matrix.order), matrix.quantization)
        product = self._product(rows, matrix.outputs, matrix.inputs, matrix.heads, False, matrix.quantization)
        product = product._replace(stack_outputs=stack_outputs)
        options = self._options(product)
        grid = divide_up(tokens, options["ROWS"]), divide_up(matrix.outputs, options["COLUMNS"])
        shares = divide_up(matrix.inputs, product.part) if grid[0] * grid[1] < self._tiles.gpu.processors else 1
        out = rows.new_empty((tokens, matrix.heads * matrix.outputs), dtype=self._dtype if rounded else float32)
        parts = rows.new_empty((shares, *out.shape) if shares > 1 else (1,), dtype=float32)
        products.linear[*grid, matrix.heads * shares](
            rows, matrix.data, matrix.bias, out, parts, tokens, shares, matrix.heads, product.part, **options
        )
        if shares > 1:
            products.add_parts[tokens, divide_up(matrix.outputs, _ADDED_COLUMNS)](
                parts, matrix.bias, out, shares, matrix.outputs, _ADDED_COLUMNS, **UNFUSED
            )
        return out

    def experts(self, rows: Tensor, ids: Tensor, table: ExpertTable | DeviceCall, out: Tensor) -> None:
        form = table.format
        source: tuple[Tensor | None, ...]
        if isinstance(table, ExpertTable):
            experts, source = len(table.slots), (table.blobs, table.slots, None)
            blob_bytes, tokens_at, pairs_at = table.blobs.stride(0), None, None
        else:
            experts, source = table.experts, (None, None, table.words)
            blob_bytes, tokens_at, pairs_at = self.expert_bytes(form), table.words, table.words[1:]
        groups = _Groups(
            ids.new_empty(experts, len(rows), 2), ids.new_empty(experts), ids.new_empty(experts, dtype=int64)
        )
        products.group_pairs[(experts,)](
            ids, *source, *groups, len(rows), len(out), blob_bytes, ids.shape[1], _GROUPING_CHUNK, **UNFUSED
        )
        hidden = out.new_empty(len(out), form.inner)
        is_counted = tokens_at is None
        if form.ordered:
            rows = self._in_order(rows, groups, form, len(out))
        self._grouped(self._as_input(rows, form.gated, tokens_at), groups, form, hidden, True, is_counted)
        self._grouped(self._as_input(hidden, form.down, pairs_at), groups, form, out, False, is_counted)

    def _in_order(self, rows: Tensor, groups: _Groups, form: ExpertFormat, pairs: int) -> Tensor:
        """Each pair's row, with its elements in its expert's order."""
        experts, room, _ = groups.members.shape
        out = rows.new_empty(pairs, form.width)
        order_at = self.expert_bytes(form) - 4 * (form.width + form.biases)
        products.order_rows[experts, divide_up(form.width, _ORDERED_COLUMNS)](
            rows, *groups, out, room, order_at, form.width, _ORDERED_ROWS, _ORDERED_COLUMNS, **UNFUSED
        )
        return out

    def _grouped(
        self, rows: Tensor, groups: _Groups, form: ExpertFormat, out: Tensor, is_first: bool, is_counted: bool
    ) -> None:
        """`is_counted` says whether all of `out` is used, or only as much as the device knows."""
        experts, room, _ = groups.members.shape
        outputs, inputs = (form.first_outputs, form.width) if is_first else (form.width, form.inner)
        quantization = form.gated if is_first else form.down
        options = self._options(
            self._product(rows, outputs, inputs, experts, True, quantization)._replace(is_gated=is_first)
        )
        tiles = min(len(out), len(out) // options["ROWS"] + experts) * divide_up(outputs, options["COLUMNS"])
        biases_at = self.expert_bytes(form) - 4 * (form.biases if is_first else form.width)
        products.grouped[(tiles if is_counted else min(tiles, self._few_programs),)](
            *(rows, *groups, out, room),
            EXPERTS=experts,
            PADDED_EXPERTS=padded(experts),
            MATRIX_AT=0 if is_first else form.part_bytes(self._dtype.itemsize)[0],
            BIASES_AT=biases_at if form.biased else 0,
            READS_PAIRS=form.ordered or not is_first,
            ACTIVATION=form.activation.kind if is_first else "",
            LIMIT=form.activation.limit,
            ALPHA=form.activation.alpha,
            **options,
        )

    def _as_input(self, rows: Tensor, quantization: Quantization | None, device_count: Tensor | None = None) -> Tensor:
        if self._rounds_to_fp8 and quantization and quantization.is_fp8 and rows.dtype is not int32:
            return self.to_fp8(rows, quantization.of_fp8_rows, device_count)
        return rows

    def _product(
        self, rows: Tensor, outputs: int, inputs: int, matrices: int, grouped: bool, quantization: Quantization | None
    ) -> Product:
        element_bytes = 1 if rows.dtype is int32 else self._dtype.itemsize
        return Product(outputs, inputs, matrices, grouped, element_bytes, quantization or PLAIN)

    def _options(self, product: Product) -> dict[str, Any]:
        tile = self._tiles.tile(product)
        return {
            "FORM": Layout.of(product.quantization, product.inputs),
            "OUTPUTS": product.outputs,
            "INPUTS": product.inputs,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "DEPTH": product.depth,
            "STAGES": tile.stages,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            **(ALL_REGISTERS if product.is_unpacked else {}),
            **UNFUSED,
        }
