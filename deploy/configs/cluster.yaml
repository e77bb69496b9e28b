# What the files in deploy/ray serve with. Their serve.sh adds the router's address and keys, unless they are set here.
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
cpu_workers_per_node: 1  # a second would only share its cores, so a new CPU worker brings a new node

autoscale:
  enabled: true
  attention:
    max: 8
    target_qps: auto  # for each worker: `moesaic plan` estimates it for your model, and `auto` learns it
  experts:
    max: 8

log:
  file: ~/.moesaic/log.jsonl

# For RoCE v2 between nodes; NVLink needs no setting.
# exchange:
#   roce: {cards: "mlx5_0,mlx5_1", interface: bond0, traffic_class: 106}
