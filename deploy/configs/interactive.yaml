# Low latency, for people and agents that wait for each token.
version: 1

router:
  max_requests: 256  # for such clients, a quick refusal is better than a long queue

attention:
  max_batch_tokens: 256  # short steps, so that a new prompt delays each token of the open streams only a little
  max_running: 64

experts:
  workers: 0  # avoids a round trip in every layer; on several machines, use expert workers and `copies: 2`

autoscale:
  enabled: true
  max_queue_s: 0.5
  down_after_s: 300
  attention: {min: 1, max: 4, standby: 1}
