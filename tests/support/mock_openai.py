"""An OpenAI-compatible server that says whatever a test wants, however odd."""

import contextlib
import json
import ssl
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
CUT = object()  # among a reply's parts, it closes the connection in the middle of the body


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def delta(finish_reason=None, index=0, **fields):
    return event({"choices": [{"index": index, "delta": fields, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens, **details):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event({"choices": [], "usage": counts | details})


@dataclass
class Reply:
    parts: object  # an iterable of bytes, each of which is sent as it comes
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "text/event-stream"})


def json_reply(value, status=200, **headers):
    return Reply([json.dumps(value).encode()], status, {"Content-Type": "application/json"} | headers)


@dataclass
class Received:
    path: str
    headers: dict
    body: dict | None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def log_message(self, *_):
        pass

    def _answer(self, body):
        mock = self.server
        mock.received.append(Received(self.path, {name.lower(): text for name, text in self.headers.items()}, body))
        reply = mock.models if body is None else mock.answer(body) if callable(mock.answer) else mock.answer
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        try:
            self.send_response(reply.status)
            for name, text in (reply.headers | {"Transfer-Encoding": "chunked"}).items():
                self.send_header(name, text)
            self.end_headers()
            for part in reply.parts:
                if part is CUT:
                    self.close_connection = True
                    return
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
            self.wfile.write(b"0\r\n\r\n")
        except OSError:
            self.close_connection = True
            mock.client_left.set()


class MockServer(ThreadingHTTPServer):
    """`answer` is a `Reply`, its parts, or a function from a request's body to either."""

    request_queue_size = 512

    def __init__(self, answer=None, authority=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer or [delta(content="Hi"), delta("stop"), usage(3, 1), DONE]
        self.models = json_reply({"data": [{"id": "mock"}, {"id": "second"}]})
        self.received = []
        self.client_left = threading.Event()
        self.closing = threading.Event()  # an answer that should hang can wait for it
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.server_port}/v1"
        if authority:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def bodies(self):
        return [received.body for received in self.received if received.body is not None]

    def handle_error(self, *_):
        """A client may reset its connection."""

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        with contextlib.suppress(OSError):
            self.server_close()
