"""`moesaic batch`: a file of requests, through a cluster's OpenAI routes."""

import json
import queue
import ssl
import threading
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from moesaic.cluster.batch.files import Line, Results, read_lines
from moesaic.cluster.user_io.terminal import say, warn
from moesaic.protos.errors import ConfigError, MoesaicError, UnavailableError

_ATTEMPTS = 5  # at a cluster that does not answer
_PASSING = (408, 503)  # statuses that are no fault of the line
_RETRY_S = 1.0
_ANSWER_TIMEOUT_S = 3600


class Sender:
    def __init__(self, base_url: str, api_key: str | None, trusted: Path | None) -> None:
        self._base_url = base_url
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {(api_key or '').strip()}"}
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=trusted))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def send(self, line: Line) -> dict[str, Any]:
        """The cluster's last word on a line. What is no fault of the line is tried again, and then raised."""
        body, failures = json.dumps(line.body | {"stream": False}).encode(), 0
        while True:
            try:
                status, headers, content = self._post(
                    urllib.request.Request(self._base_url + line.url, body, self._headers)
                )
            except (OSError, HTTPException, ValueError) as error:
                status, content = 503, {"error": {"message": f"{self._base_url} does not answer: {error}"}}
            if status == 429:
                time.sleep(int(headers.get("retry-after-ms", 1000)) / 1000)
            elif status == 500 and (failures := failures + 1) < _ATTEMPTS:
                time.sleep(_RETRY_S)
            elif status not in (401, *_PASSING):
                return {"status_code": status, "request_id": headers.get("x-request-id"), "body": content}
            elif status in _PASSING and (failures := failures + 1) < _ATTEMPTS:
                time.sleep(_RETRY_S)
            else:
                raise UnavailableError(f"{content['error']['message']}; the same command resumes the batch")

    def _post(self, request: urllib.request.Request) -> tuple[int, Any, Any]:
        try:
            response = self._opener.open(request, timeout=_ANSWER_TIMEOUT_S)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, json.load(response)


def run_batch(source: Path, target: Path, sender: Sender, concurrency: int, strict: bool = False) -> None:
    """Results are written as they come, so not in the input's order. It raises if all fail, or if `strict`, any."""
    lines = list(read_lines(source))
    if target.exists() and target.samefile(source):
        raise ConfigError("the output would overwrite the input")
    if not lines:
        warn(f"{source} has no requests")
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))
    with Results(target, {line.id for line in lines}) as results, bar:
        earlier = len(results.done)
        task = bar.add_task("Requests", total=len(lines), completed=earlier)
        left = [line for line in lines if line.id not in results.done]
        outcomes = _send_all(left, sender, concurrency)
        for _ in left:
            if isinstance(outcome := outcomes.get(), MoesaicError):
                raise outcome
            results.add(*outcome)
            bar.advance(task)
    resumed = f", {earlier} of them from an earlier run" if earlier else ""
    say(f"{target} has {len(lines)} results{resumed}. {results.failed} failed.")
    if results.failed and (strict or results.failed == len(lines)):
        raise MoesaicError(f"{results.failed} of {len(lines)} lines failed, such as {results.first_failure}")
    if results.failed:
        warn(f"the same command tries the failed lines again, such as {results.first_failure}")


def _send_all(lines: list[Line], sender: Sender, concurrency: int) -> queue.SimpleQueue[Any]:
    """On daemon threads, so that Ctrl-C waits for no answer. Each line gives (line, response), or an error."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    shared = iter(lines)

    def work() -> None:
        try:
            for line in shared:
                outcomes.put((line, None if line.error else sender.send(line)))
        except Exception as error:
            outcomes.put(error if isinstance(error, MoesaicError) else MoesaicError(f"{type(error).__name__}: {error}"))

    for _ in range(min(concurrency, len(lines))):
        threading.Thread(target=work, daemon=True).start()
    return outcomes
