# Moesaic on your own machines. Set the addresses and the ssh key here and the model in deploy/configs/cluster.yaml,
# then: ray up deploy/ray/local.yaml
# Each machine needs sshd, rsync, a C++ compiler, and Python 3.11 or later with its headers and venv.
cluster_name: moesaic

provider:
  type: local
  head_ip: 192.0.2.10  # the head node runs Moesaic's workers too
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 1  # machines that are always in use, besides the head node; the others join when the load needs them

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:  # the paths on the right are relative, so run `ray up` from the root of the checkout
  ~/.moesaic/source/pyproject.toml: pyproject.toml
  ~/.moesaic/source/CMakeLists.txt: CMakeLists.txt
  ~/.moesaic/source/README.md: README.md
  ~/.moesaic/source/cluster: cluster
  ~/.moesaic/source/deploy: deploy
  ~/.moesaic/source/protos: protos
  ~/.moesaic/source/router: router
  ~/.moesaic/source/workers: workers
  # ~/.moesaic/redis.env: ~/moesaic-redis.env  # lets the head node come back after a failure; see redis.sh
rsync_exclude: ["**/__pycache__"]
cluster_synced_files: [~/.moesaic/versions.txt]

setup_commands:
  - bash ~/.moesaic/source/deploy/ray/install.sh

# --node-ip-address is the address at which ssh reached the node.
# Version 2 of Ray's autoscaler is turned off, because it starts no nodes with the local provider.
# --num-cpus offers all cores, because Ray would count a quota below one core as none. Moesaic finds the real limit.
# Keep --min-nodes at min_workers plus one for the head node.
head_start_ray_commands:
  - ray stop
  - >-
    . ~/.moesaic/source/deploy/ray/redis.sh;
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --object-store-memory=200000000
    --num-cpus=$(nproc --all) --include-dashboard=false --disable-usage-stats "${redis_options[@]}"
  - RAY_enable_autoscaler_v2=0 bash ~/.moesaic/source/deploy/ray/serve.sh --min-nodes 2

worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --num-cpus=$(nproc --all)
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --object-store-memory=200000000
  - bash ~/.moesaic/source/deploy/ray/sweep.sh
