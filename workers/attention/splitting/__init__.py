"""One request on several attention workers. Its own worker is the owner, and the others are its helpers.

A round is one step of the owner's in which helpers take part. It is split along one of two dimensions:

- By tokens, for a prompt. The owner computes its chunk, and each helper the next range. After each layer's mixer, a
  worker sends what it has cached to those with later ranges, which wait for that before their own mixer. So the owner
  never waits within a step, and takes the helpers' ranges into its cache after it.
- By heads, for decoding. In each layer that can be split, the owner sends the mixer's input. Each worker attends with
  its part of the heads, and the owner puts the parts side by side.

Every result is computed whole by one worker, and nothing is summed across workers, so no bit changes. The owner has the
whole cache at all times, and computes whatever a helper fails to deliver.
"""
