# For people and agents who wait for each token.
version: 1

router:
  max_requests: 256  # a quick refusal serves them better than a long queue

attention:
  max_batch_tokens: 256  # an arriving prompt delays the open streams by one short step at a time
  max_running: 64

experts:
  workers: 0  # no link in any layer; on several machines, use expert workers and `copies: 2`

autoscale:
  enabled: true
  max_queue_s: 0.5
  down_after_s: 300
  attention: {min: 1, max: 4, standby: 1}
