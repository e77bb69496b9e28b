"""The ways in which a link moves its bytes: shared memory, gloo and NCCL."""
