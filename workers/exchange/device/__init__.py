"""The exchange as Triton kernels, which fit into a CUDA graph: the split into requests, and the `ipc` link.

On an `ipc` link each end has an outbox in its own GPU's memory, which the other end maps and only reads. So whatever a
peer does after it was given up, it cannot touch this worker's memory. An outbox has a letter and a payload for each
micro-batch. A call is one word in the caller's letter, stored after the request. The callee answers by storing the same
word in its own letter, after the reply. A sender that dies or freezes at any point has sent a whole message or none.

    caller (attention)                                     callee (experts)
    split, put: request and word            ----------->   pick the calls of one layer, gather them, check them
    wait for the word, or until it is lost                 compute them in one pass
    collect the outputs                     <-----------   scatter the replies, publish the words

Only `outbox` and `link` can be imported without Triton.
"""
