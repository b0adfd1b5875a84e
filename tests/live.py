"""These helpers run a real server, either on a thread of the test's process or in its own."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import urllib.request

import httpx

from bench.local import local_server
from tests.support import PATIENCE, ROOT, Tap, wait_for

# This opener ignores any proxy that the environment names.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LiveServer:
    """A live server is a running uvicorn, with an HTTP client for it and a tap on its engine."""

    def __init__(self, worker, server, url):
        self.server = server
        self.url = url
        self.port = httpx.URL(url).port
        self.worker = worker
        self.tap = Tap(worker) if worker.info.task == "generate" else None
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def post(self, path, **body):
        return self.client.post(path, content=json.dumps(body))

    def lines(self, **body):
        """Post to /generate_stream, and return its parsed lines."""
        response = self.post("/generate_stream", **body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.iter_lines()]

    def text(self, **body):
        """Post to /generate_stream, and return the generated text."""
        return "".join(line["text"] for line in self.lines(**body))

    def load(self):
        """Return the engine's statistics."""
        return self.worker.engine.stats()

    def wait_until_idle(self):
        """Wait until no request is open, and the engine has freed every page."""

        def is_idle():
            stats = self.load()
            engine_is_busy = stats.running or stats.waiting or stats.cache_usage
            return not engine_is_busy and not self.server.state.open_requests

        wait_for(is_idle)


@contextlib.contextmanager
def serving(path, **flags):
    """Serve the model at `path` on a thread, with these settings."""
    with local_server(path, **flags) as (worker, server, url):
        live = LiveServer(worker, server, url)
        try:
            yield live
        finally:
            if live.tap:
                live.tap.reset()
            live.client.close()


def connect(server, path, body):
    """Send a POST on a raw socket, and return the socket without reading from it."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def command(*arguments):
    """Return the command line that runs `tokenwell` with these arguments."""
    return [sys.executable, "-m", "server", *map(str, arguments)]


@contextlib.contextmanager
def process(arguments, **options):
    """Run a server in a process of its own. Yield the process, and the URL that it prints."""
    with subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options
    ) as child:
        try:
            yield child, _wait_for_url(child)
        finally:
            child.terminate()
            try:
                child.wait(PATIENCE)
            finally:
                child.kill()


def _wait_for_url(child):
    for line in child.stdout:
        if match := re.search(r"ready at (\S+)", line):
            return match[1]
    raise AssertionError("The server ended before it was ready.")
