"""Telling routers and attention workers whom to call.

Each message has the whole of what should be, and never a change, so it can be repeated or skipped.
"""

from moesaic.cluster.controller.processes.interfaces import AttentionWorkerApi, RouterApi
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.policies.worker_states import State
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.contracts.settings import Traffic


def tell_routers(state: ClusterState, status: StatusReply, config_yaml: str) -> None:
    deployments = state.by_traffic
    places = {own.name: place for place, own in reversed(list(enumerate(deployments)))}
    newest_first = sorted(deployments, key=lambda own: (places[own.name], -own.number))
    traffic = [Traffic(own.id, own.name, own.share) for own in newest_first if own.has_served]
    attention = {
        worker: (own, group)
        for own in deployments
        for group in own.groups.values()
        for worker in group.callers
        if worker.address
    }
    all_addresses = {worker.id: worker.address for worker in attention if worker.address}
    group_of = {worker.id: group.number for worker, (_, group) in attention.items()}
    owners = {worker.id: own.id for worker, (own, _) in attention.items()}
    serving = [group for own in deployments for group in own.serving_groups]
    ready = {group: [worker.id for worker in group.callers_in(State.READY)] for group in serving}
    shares = [state.router_shares(own) for own in deployments]
    overdue = [worker.id for worker in attention if worker.state is State.DRAINING and state.overdue_s(worker) > 0]
    for router in state.routers:
        share = [group for own in shares for group in own[router]]
        addresses = all_addresses
        if len(share) < len(serving) and router.report:  # it keeps other groups' workers until it has no jobs there
            kept = {worker.id for group in share for worker in group.callers}
            kept |= router.report.in_service.union(name for name, jobs in router.report.open_jobs.items() if jobs)
            addresses = {name: address for name, address in addresses.items() if name in kept}
        in_service = [name for group in share for name in ready[group]]
        expected = [own for own in traffic if own.share or own.id not in router.retry_at_s]
        router.updates.set(RouterApi.set_traffic, expected)
        router.updates.set(RouterApi.set_workers, addresses, in_service, group_of, owners)
        router.updates.set(RouterApi.hand_over, overdue)
        router.updates.set(RouterApi.show_config, config_yaml)
        router.updates.set(RouterApi.show, status, router.saved_answers)
        router.updates.set(RouterApi.show_load, deployments[0].expert_rows)


def tell_attention_workers(state: ClusterState) -> None:
    for group in (group for own in state.by_traffic if not own.is_colocated for group in own.groups.values()):
        if group.is_placement_saved:
            experts = group.expert_addresses()
            for worker in group.callers:
                worker.updates.set(AttentionWorkerApi.place, experts, group.placement)


def tell_of_encoders(state: ClusterState) -> None:
    """A group that has no encoder worker in service uses those of the others."""
    for deployment in (own for own in state.by_traffic if own.encoder.most):
        addresses = {group: group.encoder_addresses() for group in deployment.groups.values()}
        everyone = {name: address for own in addresses.values() for name, address in own.items()}
        for group, own in addresses.items():
            for worker in group.callers:
                worker.updates.set(AttentionWorkerApi.use_encoders, own or everyone)
