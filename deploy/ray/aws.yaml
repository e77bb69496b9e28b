# Moesaic on AWS: a CPU head node, and nodes with 8 GPUs on NVLink.
# This file passes Ray's validation, but has never been launched.
# Set both ImageIds here and the model in deploy/configs/cluster.yaml, then: ray up deploy/ray/aws.yaml
cluster_name: moesaic
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # keep all nodes in one zone, since they exchange data in every layer
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps Moesaic's workers off the head node
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: ami-REPLACE  # Ubuntu 24.04
      BlockDeviceMappings:  # the head node downloads no weights
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: ami-REPLACE  # a Deep Learning Base GPU AMI on Ubuntu 24.04, which has the driver and Fabric Manager
      BlockDeviceMappings:  # this holds the checkpoint if the instance type has no NVMe disks of its own
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000, VolumeType: gp3, Iops: 4000, Throughput: 1000}}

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
  - bash ~/.moesaic/source/deploy/ray/install.sh boto3
worker_setup_commands:
  - bash ~/.moesaic/source/deploy/ray/nvme.sh /dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*
  - bash ~/.moesaic/source/deploy/ray/install.sh

head_start_ray_commands:
  - ray stop
  - >-
    . ~/.moesaic/source/deploy/ray/redis.sh;
    ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --num-cpus=0
    --object-store-memory=200000000 --include-dashboard=false --disable-usage-stats "${redis_options[@]}"
  - bash ~/.moesaic/source/deploy/ray/serve.sh --min-nodes 1

# NVLink needs no setting. AWS has EFA in place of RoCE, so do not set exchange.roce. Between nodes, NCCL uses TCP
# unless you add EFA interfaces to node_config and the image has the aws-ofi-nccl plug-in.
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; FI_PROVIDER=efa FI_EFA_USE_DEVICE_RDMA=1
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=200000000
