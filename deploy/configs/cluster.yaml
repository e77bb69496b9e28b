# The config that `ray up` serves with. Unless you set router.host and router.keys_file, deploy/ray/serve.sh does.
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
cpu_workers_per_node: 1  # a second worker would only share the node's cores, so each new one gets a new node

autoscale:
  enabled: true
  attention:
    max: 8
    target_qps: auto  # requests per second for one worker; `auto` learns it, and `moesaic plan` estimates it
  experts:
    max: 8

log:
  file: ~/.moesaic/log.jsonl

# For RoCE v2 between nodes; NVLink needs no setting.
# exchange:
#   roce: {cards: "mlx5_0,mlx5_1", interface: bond0, traffic_class: 106}
