"""Finding tensors in a folder of safetensors files, without reading them."""

import hashlib
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from moesaic.protos.errors import CheckpointError
from moesaic.protos.files import read_json

INDEX = "model.safetensors.index.json"
_SINGLE_SHARD = "model.safetensors"
_FLOATS = ("BF16", "F16", "F32")
_ELEMENT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I8": 1, "U8": 1, "BOOL": 1, "I16": 2, "I32": 4, "I64": 8}
_ELEMENT_BYTES["F8_E4M3"] = 1
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_FINGERPRINT_SAMPLES, _SAMPLE_BYTES = 16, 4096


def stamp_of(descriptor: int) -> tuple[int, int]:
    """It changes when a file is written to, cut short or replaced. The modification time could be put back."""
    status = os.fstat(descriptor)
    return status.st_size, status.st_ctime_ns


@dataclass(frozen=True)
class Extent:
    """A contiguous tensor, or a part of one, in a file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    name: str = ""  # of the whole tensor
    stamp: tuple[int, int] = (0, 0)  # of the file, when its header was read

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * _ELEMENT_BYTES[self.dtype]

    @property
    def extents(self) -> tuple["Extent", ...]:
        return (self,)

    @property
    def quantization(self) -> None:
        return None

    def rows(self, start: int, stop: int) -> "Extent":
        offset = self.offset + start * self.nbytes // self.shape[0]
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def row(self, index: int) -> "Extent":
        return replace(self.rows(index, index + 1), shape=self.shape[1:])


def read_index(folder: Path) -> dict[str, str]:
    """The shard of each tensor."""
    homes = read_json(folder / INDEX).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise CheckpointError(f"{folder / INDEX} has no valid weight_map")
    return homes


class Checkpoint:
    """Opening one checks that every shard is there and whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digest = hashlib.sha256()
        if (folder / INDEX).exists():
            self._extents = self._read_indexed()
        elif (folder / _SINGLE_SHARD).exists():
            self._extents = self._read_shard(folder / _SINGLE_SHARD)
        else:
            raise CheckpointError(f"{folder} has neither {_SINGLE_SHARD} nor {INDEX}")

    @property
    def fingerprint(self) -> str:
        """Covers the headers and samples of the data, so it tells fine-tunes of one model apart."""
        return self._digest.hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents.values())

    def __getitem__(self, name: str) -> Extent:
        extent = self._extents.get(name)
        if extent is None:
            raise CheckpointError(f"the checkpoint in {self._folder} has no tensor {name}")
        return extent

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = _FLOATS) -> Extent:
        """The tensor of that name, which must have that shape."""
        extent = self[name]
        if extent.shape != shape:
            raise CheckpointError(f"{name} in {extent.path} has shape {extent.shape}, but config.json implies {shape}")
        if extent.dtype not in dtypes:
            raise CheckpointError(f"{name} in {extent.path} is {extent.dtype}; supported: {', '.join(dtypes)}")
        return extent

    def _read_indexed(self) -> dict[str, Extent]:
        homes = read_index(self._folder)
        shards = {shard: self._read_shard(self._folder / shard) for shard in sorted(set(homes.values()))}
        for name, shard in homes.items():
            if name not in shards[shard]:
                raise CheckpointError(f"the index puts {name} in {self._folder / shard}, which does not hold it")
        return {name: shards[shard][name] for name, shard in homes.items()}

    def _read_shard(self, path: Path) -> dict[str, Extent]:
        try:
            with path.open("rb") as file:
                size, _ = stamp = stamp_of(file.fileno())
                data_start = 8 + int.from_bytes(file.read(8), "little")
                if data_start > min(size, _MAX_HEADER_BYTES):
                    raise CheckpointError(f"shard {path} is cut short, or is not a safetensors file")
                header = file.read(data_start - 8)
                self._digest.update(header)
                for sample in range(_FINGERPRINT_SAMPLES):
                    file.seek(data_start + (size - data_start) * sample // _FINGERPRINT_SAMPLES)
                    self._digest.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise CheckpointError(f"cannot read shard {path}: {error.strerror}") from None
        extents, data_end = _parse_header(path, stamp, header, data_start)
        if size < data_end:
            raise CheckpointError(f"shard {path} is cut short: it has {size:,} of {data_end:,} bytes")
        return extents


def _parse_header(path: Path, stamp: tuple[int, int], header: bytes, data_start: int) -> tuple[dict[str, Extent], int]:
    """A shard's tensors, and where the last one ends."""
    extents, data_end = {}, data_start
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            start, end = entry["data_offsets"]
            extent = extents[name] = Extent(
                path, data_start + start, entry["dtype"], tuple(entry["shape"]), name, stamp
            )
            if start < 0 or (extent.dtype in _ELEMENT_BYTES and extent.nbytes != end - start):
                raise ValueError(f"the offsets of {name} do not fit its shape")
            data_end = max(data_end, data_start + end)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"shard {path} has a damaged header: {error}") from None
    return extents, data_end
