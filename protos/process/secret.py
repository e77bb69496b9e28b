"""The check that a call to a worker comes from its own cluster."""

import hmac

import grpc

from moesaic.protos.process.network import SECRET_KEY


def check_secret(context: grpc.ServicerContext, secret: str) -> None:
    shown = str(dict(context.invocation_metadata()).get(SECRET_KEY, ""))
    if not hmac.compare_digest(shown.encode(), secret.encode()):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "a worker serves only its own cluster's routers")
