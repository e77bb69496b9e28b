# For `moesaic batch`, and other work where only the total time counts.
version: 1
peer_timeout_s: 10  # a large step's payloads take longer to cross a link
drain_timeout_s: 300

router:
  max_requests: 16384

attention:
  max_batch_tokens: 8192  # each pass over the weights serves many rows
  max_running: 1024

log:
  level: warning
