"""What `serve` prints once its cluster is ready."""

from moesaic.cluster.cli.reports.model_notes import notes_on_cache
from moesaic.cluster.cli.reports.status_text import (
    describe_links,
    describe_tiers,
    describe_workers,
)
from moesaic.cluster.layout.initial import Layout
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.cluster.user_io.terminal import invocation, say, warn
from moesaic.protos.admin_pb2 import RouterStatus, StatusReply
from moesaic.protos.contracts.roles import Role
from moesaic.router.client import DEFAULT_ADDRESS
from moesaic.workers.models.model import Model

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def announce_start(layout: Layout, model: Model, status: StatusReply, has_tls: bool, elapsed_s: float) -> None:
    workers = status.workers
    settings = layout.workers[0].settings
    first, *others = status.routers
    say("\n".join([describe_workers(workers), *describe_links(workers), *describe_tiers(workers)]))
    if len(status.deployments) > 1:
        for own in status.deployments:
            say(f"{own.id} is {own.source}, with {100 * own.share:.3g}% of the requests for {own.name}")
    own_workers = [worker for worker in workers if worker.deployment == layout.deployment.id]
    kv_bytes = min(worker.kv_cache_bytes for worker in own_workers if worker.role == Role.ATTENTION)
    cache = model.with_kv_dtype(layout.attention.kv_dtype).spec.cache
    for note in notes_on_cache(cache, settings.dtype, layout.attention, kv_bytes):
        warn(note)
    if model.spec.vision and not layout.deployment.images:
        say(f"It takes no images: {layout.deployment.why_no_images}")
    if layout.attention.split > 1 and layout.deployment.separable_heads == 1:
        warn(
            "attention.split shares only prompts here: decoding is split by heads, which needs full attention with"
            " several KV heads and no int8 cache, or latent attention that is not sparse"
        )
    if settings.kernels == "auto" and any(worker.kernels == "reference" for worker in workers):
        warn(
            "using the slow reference kernels, because Moesaic was installed without a C++ compiler or Python's headers"
        )
    if settings.link_format == "compact" and layout.placement.holders:
        warn("exchange.format is compact, so outputs are approximate, and depend on where the experts are")
    for router in others:
        say(describe_router(router))
    host, _, port = first.grpc_address.rpartition(":")
    address = f"{_WILDCARDS.get(host, host)}:{port}"
    option = "" if address == DEFAULT_ADDRESS else f" --address {address}"
    if has_tls:
        option += " --tls"
    scheme = "https" if has_tls else "http"
    say(
        f"{settings.dtype}, a context of {layout.deployment.max_model_len} tokens,"
        f" {format_size(kv_bytes)} of KV cache for each attention worker\n"
        f"Ready in {elapsed_s:.1f} s: gRPC on {first.grpc_address}, OpenAI's API on {scheme}://{first.http_address}/v1\n\n"
        f'Ask:   {invocation()} generate{option} "Why is the sky blue?"\n'
        f"Watch: {scheme}://{address.rpartition(':')[0]}:{first.http_address.rpartition(':')[2]}/\n"
        f"Stop:  {invocation()} stop{option}"
    )


def describe_router(router: RouterStatus) -> str:
    return f"{router.id} is on {router.node}, at {router.grpc_address} for gRPC and {router.http_address} for HTTP"
