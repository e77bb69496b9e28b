"""Sending a batch's requests to a cluster's OpenAI routes."""

import json
import ssl
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3

from moesaic.cluster.batch.input_lines import Line
from moesaic.cluster.batch.results import error_message
from moesaic.protos.errors import UnavailableError

_ANSWER_TIMEOUT_S = 3600
# A request is tried five times in five seconds. A 429 does not count, since it says when to come back.
_RETRIES = urllib3.Retry(
    total=4,
    backoff_factor=0.5,
    backoff_max=2,
    allowed_methods=["POST"],
    status_forcelist=[408, 500, 502, 503, 504],
    respect_retry_after_header=False,
    raise_on_status=False,
)
# These statuses are not the line's fault, so they stop the run instead of becoming its result.
_STOPPING_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.SERVICE_UNAVAILABLE)


class Sender:
    """An HTTP client for one cluster, which threads can share. It ignores the environment's proxy settings."""

    def __init__(self, base_url: str, api_key: str | None, tls_ca: Path | None) -> None:
        self._base_url = base_url
        headers = {
            "Authorization": f"Bearer {(api_key or '').strip()}",
            "Connection": "close",  # a request that waits for its turn must not hold one of the router's connections
            "Content-Type": "application/json",
        }
        context = ssl.create_default_context(cafile=tls_ca)
        self._http = urllib3.PoolManager(headers=headers, ssl_context=context, timeout=_ANSWER_TIMEOUT_S)

    def send(self, line: Line) -> dict[str, Any]:
        """Return the `response` of the line's result. Raise `UnavailableError` if the cluster gives none."""
        try:
            reply = self._post(self._base_url + line.url, json.dumps(line.body | {"stream": False}).encode())
            body = reply.json()
        except urllib3.exceptions.MaxRetryError as error:
            cause = error.reason and (error.reason.__cause__ or error.reason)
            raise _stop(f"{self._base_url} does not answer: {cause}") from None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise _stop(f"{self._base_url} does not answer with JSON: {error}") from None
        response = {"status_code": reply.status, "request_id": reply.headers.get("x-request-id"), "body": body}
        if reply.status in _STOPPING_STATUSES:
            raise _stop(error_message(response))
        return response

    def _post(self, url: str, body: bytes) -> urllib3.BaseHTTPResponse:
        """Post until the router has room for the request."""
        retries = _RETRIES
        while True:
            reply = self._http.request("POST", url, body=body, retries=retries, redirect=False)
            if reply.status != HTTPStatus.TOO_MANY_REQUESTS:
                return reply
            retries = reply.retries or retries  # earlier failures still count
            time.sleep(int(reply.headers.get("retry-after-ms", 1000)) / 1000)


def _stop(cause: str) -> UnavailableError:
    return UnavailableError(f"{cause}; the same command resumes the batch")
