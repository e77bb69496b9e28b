"""A made-up cloud, whose nodes are launched by the real scheduler of Ray's autoscaler, version 2."""

import ray
from ray.autoscaler import sdk
from ray.autoscaler.v2 import utils
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated import autoscaler_pb2
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind
from ray.experimental import internal_kv

from moesaic.cluster.layout.node_assignment import Node


class Cloud:
    """It also stands in for Ray's head, which keeps the request and the autoscaler's last answer."""

    def __init__(self, config, monkeypatch, boot_rounds=8):
        """`config` is a file for `ray up`, as a dict. The cloud starts with the head and the least workers."""
        self._config, self._boot_rounds = AutoscalingConfig(config, skip_content_hash=True), boot_rounds
        self._types = self._config.get_node_type_configs()
        self._instances = []  # the type of each, and the round from which it runs Ray
        self._constraints, self._refused = [], []
        self.round = 0
        self._instances.append((config["head_node_type"], 0))
        for name, own in self._types.items():
            self._instances += [(name, 0)] * own.min_worker_nodes
        monkeypatch.setattr(ray, "nodes", self._entries)
        monkeypatch.setattr(sdk, "request_resources", self.request)
        monkeypatch.setattr(utils, "is_autoscaler_v2", lambda: True)
        monkeypatch.setattr(internal_kv, "internal_kv_get_gcs_client", lambda: self)

    def launched(self, node_type):
        return sum(name == node_type for name, _ in self._instances)

    def nodes(self):
        return [
            Node(entry["NodeID"], "host", int(own.get("CPU", 0)), 1 << 40, int(own.get("GPU", 0)))
            for entry in self._entries()
            for own in [entry["Resources"]]
        ]

    def requested(self):
        entries = [entry for constraint in self._constraints for entry in constraint.resource_requests]
        return [dict(entry.request.resources_bundle) for entry in entries for _ in range(entry.count)]

    def run_round(self):
        self.round += 1
        reply = ResourceDemandScheduler().schedule(
            SchedulingRequest(
                disable_launch_config_check=True,
                node_type_configs=self._types,
                max_num_nodes=self._config.get_max_num_nodes(),
                cluster_resource_constraints=self._constraints,
                current_instances=[self._instance(index) for index in range(len(self._instances))],
            )
        )
        self._refused = reply.infeasible_cluster_resource_constraints
        for launch in reply.to_launch:
            self._instances += [(launch.instance_type, self.round + self._boot_rounds)] * launch.count

    def request(self, bundles, bundle_label_selectors=None):
        grouped = utils.ResourceRequestUtil.group_by_count(list(map(utils.ResourceRequestUtil.make, bundles)))
        self._constraints = [autoscaler_pb2.ClusterResourceConstraint(resource_requests=grouped)]

    def get_cluster_resource_state(self):
        state = autoscaler_pb2.ClusterResourceState(cluster_resource_constraints=self._constraints)
        return autoscaler_pb2.GetClusterResourceStateReply(cluster_resource_state=state).SerializeToString()

    def get_cluster_status(self, timeout_s):
        state = autoscaler_pb2.AutoscalingState(infeasible_cluster_resource_constraints=self._refused)
        return autoscaler_pb2.GetClusterStatusReply(autoscaling_state=state).SerializeToString()

    def _resources(self, name):
        return {key: float(amount) for key, amount in self._types[name].resources.items() if amount}

    def _entries(self):
        return [
            {"NodeID": str(index), "Alive": True, "Resources": self._resources(name)}
            for index, (name, up_round) in enumerate(self._instances)
            if up_round <= self.round
        ]

    def _instance(self, index):
        name, up_round = self._instances[index]
        is_up = up_round <= self.round
        instance = Instance(
            instance_id=str(index),
            instance_type=name,
            status=Instance.RAY_RUNNING if is_up else Instance.ALLOCATED,
            node_kind=NodeKind.WORKER if index else NodeKind.HEAD,
        )
        resources = self._resources(name)
        node = autoscaler_pb2.NodeState(total_resources=resources, available_resources=resources) if is_up else None
        return AutoscalerInstance(im_instance=instance, ray_node=node)
