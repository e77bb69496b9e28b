"""Finding tensors in a folder of safetensors files, without reading them."""

import hashlib
import json
import math
import os
import random
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from moesaic.protos.contracts.checkpoint_files import read_json, refuse_lfs_pointer
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.digests import Stamp, digest_file

INDEX = "model.safetensors.index.json"
_SINGLE_SHARD = "model.safetensors"
FLOATS = ("BF16", "F16", "F32")
_ELEMENT_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I8": 1, "U8": 1, "BOOL": 1, "I16": 2, "I32": 4, "I64": 8}
_ELEMENT_BYTES |= {"F8_E4M3": 1, "F8_E8M0": 1}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SAMPLES = 16
_SAMPLE_BYTES = 4096
_HASHING_THREADS = 16


@dataclass(eq=False)
class Shard:
    """One file of a checkpoint, and what is known of its bytes."""

    path: Path
    stamp: Stamp | None  # at which it last had `sha256`; None for a file that was not downloaded
    sha256: str = ""  # until it is first hashed

    def confirm(self, abandoned: threading.Event | None = None) -> None:
        """Take the file's present stamp if its bytes are the same as ever, and raise an error if they are not."""
        try:
            if self.stamp and self.path.stat().st_size < self.stamp.size_bytes:
                raise CheckpointError(f"shard {self.path} was cut short while in use")
            stamp, sha256 = digest_file(self.path, abandoned)
        except OSError as error:
            raise CheckpointError(f"cannot read shard {self.path}: {error.strerror}") from None
        if self.sha256:
            is_same = sha256 == self.sha256
        else:  # it must be the file whose header was read, though a `chmod` may have come in between
            is_same = self.stamp is not None and stamp == self.stamp._replace(changed_ns=stamp.changed_ns)
        if not is_same:
            raise CheckpointError(f"shard {self.path} was changed or replaced while in use")
        self.sha256 = sha256
        self.stamp = stamp


class RemoteShard(NamedTuple):
    """What the hub says of a shard that was not downloaded."""

    header: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Extent:
    """A contiguous tensor, or a part of one, in a file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    name: str = ""  # of the whole tensor
    shard: Shard | None = field(default=None, compare=False, repr=False)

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


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. The folder may also hold a second copy in another format, which is left out."""
    return sorted(set(read_index(folder).values())) if (folder / INDEX).exists() else [_SINGLE_SHARD]


class Checkpoint:
    """A folder's tensors by name. Opening it checks that every shard is there and whole, unless it is `remote`."""

    def __init__(self, folder: Path, remote: Mapping[str, RemoteShard] | None = None) -> None:
        self._folder = folder
        self._remote = remote or {}
        self._samples = hashlib.sha256()
        self._shards: dict[str, Shard] = {}
        self._claimed: set[str] = set()
        if (folder / INDEX).exists():
            self._extents = self._read_indexed()
        elif self._remote or (folder / _SINGLE_SHARD).exists():
            self._extents = self._read_shard(_SINGLE_SHARD)
        else:
            raise CheckpointError(f"{folder} has neither {_SINGLE_SHARD} nor {INDEX}")
        # It covers the headers and samples of the data, so two fine-tunes of one model may share it.
        self.sampled_digest = self._samples.hexdigest()
        del self._samples  # which cannot be pickled

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each shard, and of the index. From then on, a read notices a change by the shard's bytes."""
        unknown = [shard for shard in self._shards.values() if not shard.sha256]
        random.SystemRandom().shuffle(unknown)  # so that workers that start together share the work
        abandoned = threading.Event()
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _HASHING_THREADS)) as pool:
            try:
                list(pool.map(lambda shard: shard.confirm(abandoned), unknown))
            finally:
                abandoned.set()  # or Ctrl-C would wait for whole shards
        digests = {name: shard.sha256 for name, shard in self._shards.items()}
        if (index := self._folder / INDEX).exists():
            digests[INDEX] = hashlib.sha256(index.read_bytes()).hexdigest()
        return digests

    def unclaimed(self) -> list[Extent]:
        """The tensors that `tensor` was never asked for."""
        return [extent for name, extent in self._extents.items() if name not in self._claimed]

    def __contains__(self, name: str) -> bool:
        return name in self._extents

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._extents.values())

    def __getitem__(self, name: str) -> Extent:
        extent = self._extents.get(name)
        if extent is None:
            raise CheckpointError(f"the checkpoint in {self._folder} has no tensor {name}")
        return extent

    def tensor(self, name: str, *shape: int, dtypes: tuple[str, ...] = FLOATS) -> Extent:
        """The tensor of that name, which must have that shape."""
        extent = self[name]
        if extent.shape != shape:
            raise CheckpointError(f"{name} in {extent.path} has shape {extent.shape}, but config.json implies {shape}")
        if extent.dtype not in dtypes:
            raise CheckpointError(f"{name} in {extent.path} is {extent.dtype}; supported: {', '.join(dtypes)}")
        self._claimed.add(name)
        return extent

    def _read_indexed(self) -> dict[str, Extent]:
        homes = read_index(self._folder)
        shards = {shard: self._read_shard(shard) for shard in sorted(set(homes.values()))}
        for name, shard in homes.items():
            if name not in shards[shard]:
                raise CheckpointError(f"the index puts {name} in {self._folder / shard}, which does not hold it")
        # As in transformers, a tensor counts even if the index leaves it out.
        everything = {name: extent for extents in shards.values() for name, extent in extents.items()}
        return everything | {name: shards[shard][name] for name, shard in homes.items()}

    def _read_shard(self, name: str) -> dict[str, Extent]:
        path = self._folder / name
        if remote := self._remote.get(name):
            shard = Shard(path, None, remote.sha256)
            header = remote.header.encode()
            size_bytes = remote.size_bytes
        else:
            stamp, header = self._read_header(path)
            shard = Shard(path, stamp)
            size_bytes = stamp.size_bytes
        extents, data_end = _parse_header(shard, header)
        if size_bytes < data_end:
            raise CheckpointError(f"shard {path} is cut short: it has {size_bytes:,} of {data_end:,} bytes")
        self._shards[name] = shard
        return extents

    def _read_header(self, path: Path) -> tuple[Stamp, bytes]:
        try:
            with path.open("rb") as file:
                stamp = Stamp.of(file.fileno())
                refuse_lfs_pointer(path, file.peek())
                data_start = 8 + int.from_bytes(file.read(8), "little")
                if data_start > min(stamp.size_bytes, MAX_HEADER_BYTES):
                    raise CheckpointError(f"shard {path} is cut short, or is not a safetensors file")
                header = file.read(data_start - 8)
                self._samples.update(header)
                for sample in range(_SAMPLES):
                    file.seek(data_start + (stamp.size_bytes - data_start) * sample // _SAMPLES)
                    self._samples.update(file.read(_SAMPLE_BYTES))
        except OSError as error:
            raise CheckpointError(f"cannot read shard {path}: {error.strerror}") from None
        return stamp, header


def _parse_header(shard: Shard, header: bytes) -> tuple[dict[str, Extent], int]:
    """A shard's tensors, and where the last one ends."""
    path = shard.path
    extents = {}
    data_start = data_end = 8 + len(header)
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            start, end = entry["data_offsets"]
            extent = extents[name] = Extent(
                path, data_start + start, entry["dtype"], tuple(entry["shape"]), name, shard
            )
            if start < 0 or (extent.dtype in _ELEMENT_BYTES and extent.nbytes != end - start):
                raise ValueError(f"the offsets of {name} do not fit its shape")
            data_end = max(data_end, data_start + end)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"shard {path} has a damaged header: {error}") from None
    return extents, data_end
