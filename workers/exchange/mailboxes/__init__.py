"""The `shm` and `tcp` links, whose calls never pass through Python. The code that moves them is in `../native`.

Each end of a link has an inbox with a place for each micro-batch. A call is one message each way:

    caller (attention)                                   callee (experts)
    CALL layer, rows, pairs; expert ids and rows  ====>
                                                  <====  DONE; one output row for each pair

On `shm` both inboxes lie in a segment of the caller's, which it passes in a MEMORY header at the start and whenever it
replaces its buffers. On `tcp` a long reply is sent in the order of the experts, and those that are finished go ahead
under PART headers while the rest are computed.
"""
