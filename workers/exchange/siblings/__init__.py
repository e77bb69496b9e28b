"""Links between two attention workers that share a request.

They open with the handshake of an expert worker's links, and are of the same kinds. A message is a note on the wire,
and may have a payload. On `tcp` and `shm`, the payload follows on the wire, which for `shm` is a Unix socket. On `gloo`
and `nccl` it goes over the transport. Workers that use `ipc` for the experts use `nccl` here.
"""
