"""A real S3 server on loopback, whose requests can be made to fail."""

import functools
import os
import threading
import uuid
from dataclasses import dataclass

import pytest

_INTERNAL_ERROR = b"<Error><Code>InternalError</Code><Message>Please try again.</Message></Error>"


class Server:
    """moto's S3, behind a layer that injects faults."""

    def __init__(self) -> None:
        from moto.server import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *arguments: object) -> None:
                """Requests would drown a failing test's output."""

        self.failing: list[str] = []
        self.failures = 0
        self._lock = threading.Lock()
        self._moto = create_backend_app("s3")
        self.http = make_server("127.0.0.1", 0, self._respond, threaded=True, request_handler=Quiet)
        self.endpoint = f"http://127.0.0.1:{self.http.server_port}"

    def _respond(self, request, start_response):
        with self._lock:
            fails = request["REQUEST_METHOD"] in self.failing
            if fails:
                self.failing.remove(request["REQUEST_METHOD"])
                self.failures += 1
        if not fails:
            return self._moto(request, start_response)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        start_response("500 Internal Server Error", [("Content-Length", str(len(_INTERNAL_ERROR)))])
        return [] if request["REQUEST_METHOD"] == "HEAD" else [_INTERNAL_ERROR]


@dataclass(frozen=True)
class Bucket:
    url: str
    server: Server

    def fail_once(self, method: str) -> None:
        """Answer the next request of this HTTP method with a 500."""
        self.server.failing.append(method.upper())

    @property
    def failures(self) -> int:
        return self.server.failures


@functools.cache
def _server() -> Server:
    """One for the life of the process, because fsspec keeps its clients and their endpoint that long."""
    server = Server()
    threading.Thread(target=server.http.serve_forever, name="s3 server", daemon=True).start()
    return server


@pytest.fixture
def s3(monkeypatch: pytest.MonkeyPatch) -> Bucket:
    """A new bucket, and an environment that leads this process and its children to it alone."""
    from s3fs import S3FileSystem

    server = _server()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    server.failing.clear()
    server.failures = 0
    name = f"bucket-{uuid.uuid4().hex}"
    S3FileSystem(use_listings_cache=False).mkdir(name)
    return Bucket(f"s3://{name}", server)
