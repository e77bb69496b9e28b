# One GPU of about 12 GB, with a model that outgrows it and the host's memory. Keep the checkpoint on an NVMe SSD.
version: 1
max_model_len: 8192

attention:
  device: cuda
  workers: 1
  kv_cache: 1GiB
  max_batch_tokens: 2048  # a prefill step reads nearly every expert, so it should be long
  max_running: 4  # more streams need more experts in each step

experts:
  workers: 0
  hbm: 4GiB
  dram: 12GiB  # the rest stays on SSD
