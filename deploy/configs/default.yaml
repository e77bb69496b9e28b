# The most common keys, with their default values. Copy this file, change it, and run: moesaic serve --config FILE
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct  # a Hugging Face id or a folder
dtype: auto
max_model_len: auto

router:
  host: 127.0.0.1
  grpc_port: 50051
  http_port: 8000
  max_requests: 2048

attention:
  workers: auto
  kv_cache: auto  # or a size, such as 512MiB or 2GB
  prefix_cache: true
  max_batch_tokens: auto

experts:
  workers: auto  # with 0, each attention worker runs the experts itself
