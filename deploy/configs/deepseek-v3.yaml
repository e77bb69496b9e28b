# DeepSeek-V3 or R1 on three nodes of 8 GPUs with 80 GB each. The sizes come from `moesaic plan`.
# This config has never been run. Each node needs the checkpoint's 690 GB on its disk. Start it with:
#   moesaic serve --ray-address auto --min-nodes 3 --config FILE
version: 1
model: deepseek-ai/DeepSeek-V3
peer_timeout_s: 5

router:
  host: 0.0.0.0
  keys_file: ~/.moesaic/keys.yaml

attention:
  device: cuda
  workers: 12

experts:
  workers: 11  # each holds 55 GiB of FP8 experts

# For RoCE v2 between nodes; InfiniBand and NVLink need no setting.
# exchange:
#   roce: {cards: "mlx5_0,mlx5_1", interface: bond0, traffic_class: 106}
