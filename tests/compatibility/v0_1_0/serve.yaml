# From `moesaic plan`, for 1 x (2 cores)
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
attention:
  device: cpu
  kv_cache: 67108864
  workers: 1
autoscale:
  attention:
    target_qps: 0.0963
dtype: float32
peer_timeout_s: 10.0
replace_after_s: 60.0
log:
  level: warning
router:
  model_name: house
  keys_file: /etc/moesaic/keys.yaml
experts:
  workers: 1
