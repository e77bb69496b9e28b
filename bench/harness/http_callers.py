"""Plain HTTP clients that never retry, and note each request that fails. The tests use them too."""

import contextlib
import http.client
import json
import threading
from collections.abc import Sequence
from typing import Self

_BODY = json.dumps({"prompt": "Rain falls when", "max_tokens": 8, "temperature": 0})


def complete(connection: http.client.HTTPConnection, key: str) -> tuple[int, str]:
    """Return the status, and the answer's text or else the whole body."""
    connection.request("POST", "/v1/completions", _BODY, {"authorization": f"Bearer {key}"})
    response = connection.getresponse()
    body = response.read().decode()
    return response.status, json.loads(body)["choices"][0]["text"] if response.status == 200 else body


class HttpCallers:
    """For each address, one client keeps its connection, and another opens a new one for every request."""

    def __init__(self, addresses: Sequence[str], key: str) -> None:
        self.faults: list[str] = []
        self.answered = 0
        self._key = key
        self._is_ending = False
        with contextlib.closing(http.client.HTTPConnection(addresses[0], timeout=200)) as connection:
            self._expected = 200, complete(connection, key)[1]
        self._threads = [
            threading.Thread(target=self._repeat, args=(address, keeps_alive))
            for address in addresses
            for keeps_alive in (True, False)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_ending = True
        for thread in self._threads:
            thread.join()

    def _repeat(self, address: str, keeps_alive: bool) -> None:
        with contextlib.closing(http.client.HTTPConnection(address, timeout=200)) as connection:
            while not self._is_ending:
                try:
                    if (answer := complete(connection, self._key)) != self._expected:
                        self.faults.append(f"{address} answered {answer}")
                    self.answered += 1
                except (OSError, http.client.HTTPException) as error:
                    self.faults.append(f"{address}: {error!r}")
                    connection.close()
                if not keeps_alive:
                    connection.close()
