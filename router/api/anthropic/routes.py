"""The routes of Anthropic's Messages API, as calls on the router's core."""

from starlette.routing import Route

from moesaic.router.core.request_path import Router


def anthropic_routes(router: Router) -> list[Route]:
    return []
