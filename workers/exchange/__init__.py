"""The all-to-all between attention and expert workers, built from one link for each pair.

The attention worker is a link's caller, and the expert worker its callee. A link starts as a plain socket, on which the
two prove that they know the cluster's secret, and choose one of two ways to carry calls:

- `mailboxes` (`shm` and `tcp`), between CPU workers. Calls are sent, served and awaited in native code.
- `transports` (`gloo` and `nccl`). Python drives each transfer.

On both, the callee sends a heartbeat at intervals, busy or not, and the caller has a thread that watches for it.
"""
