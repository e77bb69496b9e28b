"""The routes of OpenAI's Responses API, as calls on the router's core."""

from starlette.routing import Route

from moesaic.router.core.request_path import Router


def responses_routes(router: Router) -> list[Route]:
    return []
