"""One small set of operations, with three back ends: plain torch, C++ for CPUs and Triton for GPUs."""
