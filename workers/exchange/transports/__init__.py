"""The `gloo` and `nccl` links. Headers go over the link's socket, and payloads over a transport. One call goes so:

    caller (attention)                     callee (experts)
    CALL layer, rows, pairs  ---------->   commits the caller to both payloads, whose sizes follow from it
                             <----------   READY: the callee has posted its receive
    expert ids and rows      ==========>
                             <----------   DONE: the callee has posted its send
                             <==========   one output row for each pair

No payload is posted before both ends have committed to it, so no transfer waits idle. The callee's headers fix the
order of transfers for both ends, however many calls are in flight. On NCCL, requests and replies have a communicator
each and overlap. Both ends still post them in that one order, so neither direction can block the other for good, even
if the GPU runs them in turn.

An NCCL send that is aborted looks complete to its receiver. So on such a link, the sender follows each payload with a
SENT once it has seen the send succeed. Only then does the receiver use the payload.
"""
