"""The KV cache's memory, and the block tables through which kernels read it."""

import numpy as np
import torch

from moesaic.workers.attention.scheduling.step import StepPlan
from moesaic.workers.kernels.memory import CPU, allocate, upload
from moesaic.workers.models.decoder import Decoder


class KvCache:
    """The runner's side of the KV cache. Its tables follow the cache manager's, by the updates in each plan.

    Kernels look a sequence's table up by its id. So no step copies a table, and the host's work for a step does not
    depend on how long its sequences are.
    """

    def __init__(self, decoder: Decoder, blocks: int, max_running: int) -> None:
        layout = decoder.spec.cache
        kernels = decoder.kernels
        self.blocks = blocks
        self.max_running = max_running
        # Layers of different groups share memory, but never a block.
        memory = allocate((layout.layers_per_block, blocks, *decoder.block_shape), kernels.dtype, kernels.device)
        self.layers = [memory[layout.place_in_block(layer)] for layer in range(decoder.spec.depth)]
        on_host = allocate((len(layout.groups), max_running, decoder.most_blocks), torch.int32)
        self.host_tables = on_host.numpy()  # [groups, sequence ids, most blocks]
        self.tables = on_host.to(kernels.device)  # on a CPU, the same memory

    def update(self, plan: StepPlan) -> None:
        if not plan.table_updates:
            return
        groups, sequence_ids, places, blocks = np.asarray(plan.table_updates).reshape(-1, 4).T
        self.host_tables[groups, sequence_ids, places] = blocks
        if self.tables.device != CPU:
            # A plan may write one entry twice, and a GPU keeps no order. So each gets the value that it ends with.
            entries = np.asarray(np.ravel_multi_index((groups, sequence_ids, places), self.host_tables.shape))
            values = self.host_tables.take(entries)
            self.tables.view(-1).index_copy_(0, upload(entries, self.tables.device), upload(values, self.tables.device))
