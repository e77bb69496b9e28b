# For one GPU of about 12 GB, and a model too large for GPU and host memory together. Keep the checkpoint on an NVMe SSD.
version: 1
max_model_len: 8192

attention:
  device: cuda
  workers: 1
  kv_cache: 1GiB
  max_batch_tokens: 2048  # every prefill step reads nearly all experts, so few large steps are best
  max_running: 4  # with more sequences, each step would have to load more experts

experts:
  workers: 0
  hbm: 4GiB
  dram: 12GiB  # the other experts are read from the SSD when they are needed
