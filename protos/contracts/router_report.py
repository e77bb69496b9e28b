"""What passes between the controller and a router while they run."""

from dataclasses import dataclass
from typing import TypeAlias

from moesaic.protos.admin_pb2 import AutoscaleRequest, ScaleRequest, StopRequest
from moesaic.protos.worker_pb2 import Load

AdminRequest: TypeAlias = ScaleRequest | AutoscaleRequest | StopRequest


@dataclass(frozen=True)
class RouterReport:
    orders: dict[int, AdminRequest]  # from `Admin`, by number, until they are answered
    offered: int  # valid requests since the router's start, refused ones included
    finished: int
    load: Load  # of the workers, from all routers
    open_jobs: dict[str, int]  # this router's, on each worker that it reaches
    troubles: dict[str, str]  # why it cannot use a worker
