# From `moesaic plan`, for 2 x (4 x Prototype)
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
attention:
  device: cuda
  workers: 2
  threads: 4
  kv_cache: 2147483648
  prefix_cache: false
  max_batch_tokens: 1024
  max_running: 128
  cuda_graphs: false
autoscale:
  attention:
    target_qps: 40.0
    min: 2
    max: 3
    standby: 1
  enabled: true
  max_queue_s: 3.0
  down_after_s: 90.0
  experts:
    min: 3
    max: 5
dtype: float32
max_model_len: 400
kernels: portable
cpu_workers_per_node: 3
peer_timeout_s: 2.5
replace_after_s: 20.0
recovery_timeout_s: 100.0
drain_timeout_s: 15.0
log:
  level: warning
  file: /var/log/moesaic.jsonl
router:
  replicas: 2
  host: localhost
  grpc_port: 50061
  http_port: 8010
  max_requests: 512
  model_name: house
  ageing_s: 5.0
  keys_file: /etc/moesaic/keys.yaml
  tls:
    certificate: /etc/moesaic/chain.pem
    key: /etc/moesaic/key.pem
  fallback:
    address: localhost:50071
    key_file: /etc/moesaic/small.key
    tls: true
    tls_ca: /etc/moesaic/ca.pem
experts:
  workers: 4
  device: cuda
  threads: 2
  merge_calls: false
  copies: 2
  rebalance_s: 30.0
  hbm: 8589934592
  dram: 17179869184
exchange:
  link: nccl
  format: compact
  roce:
    cards: mlx5_0,mlx5_1
    interface: eth1
    traffic_class: 106
  micro_batches: 2
