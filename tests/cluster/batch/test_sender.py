"""The batch command's retries, against an HTTP server on loopback that gives scripted replies."""

import http.server
import ssl
import threading
from types import SimpleNamespace

import pytest
import trustme

from moesaic.cluster.batch import sender
from moesaic.cluster.batch.input_lines import Line
from moesaic.cluster.batch.sender import Sender
from moesaic.protos.errors import UnavailableError

LINE = Line("id", "a", "/v1/completions", {"prompt": "a"}, None)
HANG_UP = None


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.statuses.pop(0)
        if status is HANG_UP:
            return
        self.send_response(status)
        for name, value in {"retry-after": "1", "retry-after-ms": "250", "x-request-id": "r"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"<html>" if status == 502 else b'{"error": {"message": "scripted"}}')

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(sender, "_RETRIES", sender._RETRIES.new(backoff_max=0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pauses_s = []
        monkeypatch.setattr(sender, "time", SimpleNamespace(sleep=server.pauses_s.append))
        yield server


def send(server, statuses, scheme="http", tls_ca=None):
    server.statuses = list(statuses)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        return Sender(f"{scheme}://127.0.0.1:{server.server_port}", None, tls_ca).send(LINE)
    finally:
        server.shutdown()


def test_a_429_is_waited_out_as_told_and_is_no_failure(server):
    assert send(server, [429] * 10 + [503, HANG_UP, 408, 500, 200])["status_code"] == 200
    assert server.pauses_s == [0.25] * 10


@pytest.mark.parametrize("statuses", [[400], [500] * 5, [500, 429] * 4 + [500]])
def test_a_refusal_or_a_lasting_internal_error_is_the_lines_result(server, statuses):
    body = {"error": {"message": "scripted"}}
    assert send(server, statuses) == {"status_code": statuses[-1], "request_id": "r", "body": body}
    assert not server.statuses


@pytest.mark.parametrize(
    ("statuses", "cause"),
    [
        ([401], "scripted"),
        ([408] * 5, "scripted"),
        ([503] * 5, "scripted"),
        ([502] * 5, "does not answer with JSON"),
        ([HANG_UP] * 5, "does not answer: "),
    ],
)
def test_trouble_that_is_not_the_lines_fault_stops_the_run(server, statuses, cause):
    with pytest.raises(UnavailableError, match=f"{cause}.*the same command resumes"):
        send(server, statuses)
    assert not server.statuses


def test_a_proxy_in_the_environment_is_ignored(server, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:0")
    monkeypatch.setenv("no_proxy", "")
    assert send(server, [200])["status_code"] == 200


def test_a_private_authority_is_trusted_only_if_it_is_given(server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    assert send(server, [200], "https", tmp_path / "ca.pem")["status_code"] == 200
    with pytest.raises(UnavailableError, match="certificate verify failed"):
        send(server, [200], "https")
