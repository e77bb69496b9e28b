# Moesaic on GCP: a CPU head node, and nodes with 8 GPUs on NVLink.
# This file passes Ray's validation, but has never been launched.
# Set the project here and the model in deploy/configs/cluster.yaml, check that the image families still exist, then:
#   ray up deploy/ray/gcp.yaml
cluster_name: moesaic
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps Moesaic's workers off the head node
    node_config:
      machineType: n2-standard-8
      networkInterfaces: &network
        - nicType: GVNIC  # A3 machines support no other type
          subnetwork: regions/us-central1/subnetworks/default
          accessConfigs: [{name: External NAT, type: ONE_TO_ONE_NAT}]
      disks:  # the head node downloads no weights
        - boot: true
          autoDelete: true
          initializeParams:
            diskType: zones/us-central1-a/diskTypes/pd-balanced  # the default is a hard disk
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  gpu:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 208, GPU: 8}
    node_config:
      machineType: a3-highgpu-8g
      scheduling: {onHostMaintenance: TERMINATE}
      networkInterfaces: *network
      disks:  # this holds the checkpoint if the machine type has no local SSDs
        - boot: true
          autoDelete: true
          initializeParams:
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            diskSizeGb: 1000
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580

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
  - bash ~/.moesaic/source/deploy/ray/apt.sh g++ mdadm python3-dev python3-venv
head_setup_commands:
  - bash ~/.moesaic/source/deploy/ray/install.sh google-api-python-client cryptography
worker_setup_commands:
  - bash ~/.moesaic/source/deploy/ray/nvme.sh /dev/disk/by-id/google-local-nvme-ssd-*
  - bash ~/.moesaic/source/deploy/ray/install.sh

# NVLink needs no setting. For RoCE between nodes, use a3-ultragpu-8g, give it networkInterfaces on an RDMA network,
# and add this to Moesaic's config: exchange: {roce: {cards: mlx5, traffic_class: 52}}
head_start_ray_commands:
  - ray stop
  - >-
    . ~/.moesaic/source/deploy/ray/redis.sh;
    ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --num-cpus=0
    --object-store-memory=200000000 --include-dashboard=false --disable-usage-stats "${redis_options[@]}"
  - bash ~/.moesaic/source/deploy/ray/serve.sh --min-nodes 1

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ulimit -l hard; ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=200000000
