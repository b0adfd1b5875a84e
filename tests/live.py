"""A real server that tests can reach into."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import urllib.request

import httpx

from bench.local import local_server
from tests.support import PATIENCE, ROOT, Tap, engine_of, wait_for

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Live:
    def __init__(self, worker, server, url):
        self.server, self.url, self.port = server, url, httpx.URL(url).port
        self.worker = worker
        self.tap = Tap(self.worker)
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def post(self, path, **body):
        return self.client.post(path, content=json.dumps(body))

    def lines(self, **body):
        response = self.post("/generate_stream", **body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.iter_lines()]

    def text(self, **body):
        return "".join(line["text"] for line in self.lines(**body))

    def load(self):
        return engine_of(self.worker).stats()

    def wait_until_idle(self):
        def idle():
            load = self.load()
            return not (load.running or load.waiting or load.cache_usage)

        wait_for(lambda: idle() and not self.server.state.open_requests)


@contextlib.contextmanager
def serving(path, **flags):
    with local_server(path, **flags) as (worker, server, url):
        live = Live(worker, server, url)
        try:
            yield live
        finally:
            live.tap.reset()
            live.client.close()


def connect(server, path, body):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def command(*arguments):
    return [sys.executable, "-m", "server", *map(str, arguments)]


@contextlib.contextmanager
def process(arguments, **options):
    """A server in a process of its own, and the URL that it prints."""
    with subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options
    ) as child:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+)", line) for line in child.stdout))
            )
            yield child, ready[1]
        finally:
            child.terminate()
            try:
                child.wait(PATIENCE)
            finally:
                child.kill()
