"""The controller's view of its cluster: who is suspect, and what `status` shows."""

import os

from moesaic.cluster.controller.router_supervisor import RouterSupervisor
from moesaic.cluster.controller.state import ClusterState, WorkerRecord
from moesaic.cluster.controller.worker_supervisor import WorkerHandle, WorkerSupervisor
from moesaic.protos.admin_pb2 import ControllerStatus, NodeStatus, StatusReply, WorkerStatus
from moesaic.protos.contracts.roles import Role


class Health:
    def __init__(self, ledger: ClusterState, fleet: WorkerSupervisor, routers: RouterSupervisor) -> None:
        self._ledger, self._fleet, self._routers = ledger, fleet, routers

    def suspicion(self, member: WorkerRecord) -> str:
        if not (life := self._fleet.lives.get(member.id)) or not member.address:
            return ""
        if life.is_silent:
            return "it does not answer the controller"
        for name, vitals in self._routers.vitals.items():
            if trouble := vitals.troubles.get(member.id):
                return f"{name} says: {trouble}"
        for other in self._ledger.pool(Role.ATTENTION, "ready") if member.id in self._ledger.placed else ():
            measured = self._fleet.lives[other.id].measured
            if measured.placement_version == self._ledger.placement.version and member.id not in measured.links:
                return f"{other.id} has no link to it"
        return ""

    def activity(self, member: WorkerRecord) -> str:
        """What a worker does or waits for, as long as it is starting."""
        if member.state == "starting":
            life = self._fleet.lives.get(member.id)
            return life.activity if life else WorkerHandle.activity
        has_no_share = (member.role, member.state) == (Role.EXPERT, "ready") and member.id not in self._ledger.placed
        return "loading a share of the experts" if has_no_share else ""

    def status(self) -> StatusReply:
        ledger = self._ledger
        return StatusReply(
            workers=map(self._worker_status, ledger.members.values()),
            scaling=ledger.scaling,
            routers=[post.status for post in ledger.posts if post.status],
            lost_routers={post.name: post.last_loss for post in ledger.posts if post.last_loss},
            controller=ControllerStatus(pid=os.getpid(), epoch=ledger.epoch),
            nodes=[
                NodeStatus(address=n.host, cpus=n.cpus, gpus=n.gpus, memory_bytes=n.memory_bytes) for n in ledger.nodes
            ],
            experts_without_holder=self._experts_without_holder(),
        )

    def _worker_status(self, member: WorkerRecord) -> WorkerStatus:
        settings, life = member.layout.settings, self._fleet.lives.get(member.id)
        activity = self.activity(member)
        status = WorkerStatus(
            id=member.id,
            role=member.role,
            state="starting" if activity else member.state,
            activity=activity,
            node=settings.host,
            pid=member.pid,
            device=settings.device,
            threads=settings.threads,
            suspect=self.suspicion(member),
        )
        status.MergeFrom(life.measured if life else WorkerStatus())
        return status

    def _experts_without_holder(self) -> int:
        ledger, lives = self._ledger, self._fleet.lives
        answering = {own.id for own in ledger.pool(Role.EXPERT) if own.address and not lives[own.id].is_silent}
        if answering >= ledger.placed:
            return 0
        return sum(answering.isdisjoint(holders) for layer in ledger.placement.holders for holders in layer)
