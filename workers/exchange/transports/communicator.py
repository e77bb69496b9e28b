"""An NCCL communicator of two ranks, called through the library that torch has loaded.

torch's process group does not suit a link. It takes its stream from a pool that other links share, and it cannot be
aborted while it connects.
"""

import ctypes
import functools
import threading
import time
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moesaic.workers.exchange.protocol.wire import LinkError
from moesaic.workers.exchange.transports.interface import CALLER, Transfer
from moesaic.workers.exchange.transports.rendezvous import WireStore
from moesaic.workers.kernels.streams import record_event

# Each channel takes one SM while a transfer lasts. NCCL would take up to 64, which starves computation and other links.
_CHANNELS = 4
_FIRST_PAUSE_S = 20e-6  # a launch takes tens of microseconds
_LONGEST_PAUSE_S = 0.01  # connecting takes seconds

# From nccl.h.
_SUCCESS = 0
_IN_PROGRESS = 7
_UINT8 = 1
_UNDEFINED = -(2**31)
_CONFIG_MAGIC = 0xCAFEBEEF
_CONFIG_VERSION = 21700


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of NCCL 2.17. Later versions read its size, and give their further fields defaults."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cga_cluster_size", c_int),
        ("min_ctas", c_int),
        ("max_ctas", c_int),
        ("net_name", c_char_p),
    )


@functools.cache
def _library() -> Any:
    nccl = ctypes.CDLL("libnccl.so.2")
    nccl.ncclGetUniqueId.argtypes = [POINTER(_UniqueId)]
    nccl.ncclCommInitRankConfig.argtypes = [POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)]
    nccl.ncclSend.argtypes = nccl.ncclRecv.argtypes = [c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
    nccl.ncclCommGetAsyncError.argtypes = [c_void_p, POINTER(c_int)]
    nccl.ncclCommAbort.argtypes = [c_void_p]
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = c_char_p
    nccl.ncclGetLastError.argtypes = [c_void_p]
    return nccl


class Communicator:
    """A communicator that posts transfers on the current stream. Only `abort` ends a wait for a lost peer.

    `send` and `recv` take the arguments that a torch process group's do, so that gloo can stand in for it.
    """

    def __init__(self, store: WireStore, rank: int) -> None:
        """It connects in the background, and the first transfer waits for that."""
        self._nccl = _library()
        self._handle = c_void_p()  # null once it is aborted
        self._calling = threading.Lock()  # NCCL allows one call at a time, and none during or after an abort
        unique_id = _UniqueId()
        if rank == CALLER:
            self._check(self._nccl.ncclGetUniqueId(unique_id))
            store.set("id", bytes(unique_id))
        else:
            unique_id = _UniqueId.from_buffer_copy(store.get("id"))
        config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, _CONFIG_VERSION)
        # This costs a thread for each transfer. But a blocking call to a lost peer could not be aborted safely.
        config.blocking = 0
        config.cga_cluster_size = config.min_ctas = _UNDEFINED
        config.max_ctas = _CHANNELS
        self._check(self._nccl.ncclCommInitRankConfig(self._handle, 2, unique_id, rank, config))

    def send(self, payloads: Sequence[Tensor], peer: int, tag: int) -> Transfer:
        return self._post(self._nccl.ncclSend, payloads[0], peer)

    def recv(self, payloads: Sequence[Tensor], peer: int, tag: int) -> Transfer:
        return self._post(self._nccl.ncclRecv, payloads[0], peer)

    def abort(self) -> None:
        with self._calling:
            if self._handle:
                self._nccl.ncclCommAbort(self._handle)
                self._handle = c_void_p()

    def poll(self) -> bool:
        """Whether NCCL has finished its last call. Raises if the communicator has failed or was aborted."""
        state = c_int()
        with self._calling:
            self._check(self._nccl.ncclCommGetAsyncError(self._live_handle(), state))
        self._check(state.value)
        return state.value == _SUCCESS

    def _post(self, operation: Any, payload: Tensor, peer: int) -> Transfer:
        stream = torch.cuda.current_stream()
        payload.record_stream(stream)  # if it is freed, torch then keeps its memory until the transfer has ended
        self._await_call()
        with self._calling:
            handle = self._live_handle()
            self._check(operation(payload.data_ptr(), payload.nbytes, _UINT8, peer, handle, stream.cuda_stream))
        self._await_call()  # until then, the transfer may not be in the stream
        return _Posted(self, record_event(stream))

    def _await_call(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self.poll():
            time.sleep(pause_s)
            pause_s = min(1.25 * pause_s, _LONGEST_PAUSE_S)

    def _live_handle(self) -> c_void_p:
        if not self._handle:
            raise LinkError("its transfer was aborted")
        return self._handle

    def _check(self, result: int) -> None:
        if result not in (_SUCCESS, _IN_PROGRESS):
            kind = self._nccl.ncclGetErrorString(result).decode()
            detail = self._nccl.ncclGetLastError(None).decode(errors="replace").strip()
            raise LinkError(f"NCCL failed with {kind}; its last warning was: {detail or 'none'}")


@dataclass(frozen=True)
class _Posted:
    communicator: Communicator
    event: Any

    def wait(self) -> None:
        self.event.synchronize()
        self.communicator.poll()
