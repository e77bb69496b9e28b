# High throughput, for `moesaic batch` and other work where only the total time counts.
version: 1
peer_timeout_s: 10  # the data of a large step takes longer to travel between workers
drain_timeout_s: 300

router:
  max_requests: 16384

attention:
  max_batch_tokens: 8192  # large steps, so that each read of the weights serves many tokens
  max_running: 1024

log:
  level: warning
