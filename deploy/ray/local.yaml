# Moesaic on your own machines. Set the addresses and the ssh key here and the model in deploy/configs/cluster.yaml,
# then: ray up deploy/ray/local.yaml
# Each machine needs sshd, rsync, a C++ compiler, and Python 3.11 or later with its headers and venv.
cluster_name: moesaic

provider:
  type: local
  head_ip: 192.0.2.10  # it takes workers too
  worker_ips: [192.0.2.11, 192.0.2.12]
min_workers: 1  # machines beside the head that are always in use; the others join as the load needs them

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:  # relative to where you run `ray up`: the root of the checkout
  ~/.moesaic/source/pyproject.toml: pyproject.toml
  ~/.moesaic/source/CMakeLists.txt: CMakeLists.txt
  ~/.moesaic/source/README.md: README.md
  ~/.moesaic/source/cluster: cluster
  ~/.moesaic/source/deploy: deploy
  ~/.moesaic/source/protos: protos
  ~/.moesaic/source/router: router
  ~/.moesaic/source/workers: workers
rsync_exclude: ["**/__pycache__"]
cluster_synced_files: [~/.moesaic/versions.txt]

setup_commands:
  - bash ~/.moesaic/source/deploy/ray/install.sh

# A node takes the address at which ssh has reached it. Ray's newer autoscaler starts no workers for this provider.
# Ray would count a quota below one core as no CPU, so it is given all; Moesaic finds out how many it may use.
# --min-nodes is min_workers and the head.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --object-store-memory=200000000
    --num-cpus=$(nproc --all) --include-dashboard=false --disable-usage-stats
  - RAY_enable_autoscaler_v2=0 bash ~/.moesaic/source/deploy/ray/serve.sh --min-nodes 2

worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --num-cpus=$(nproc --all)
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --object-store-memory=200000000
  - bash ~/.moesaic/source/deploy/ray/sweep.sh
