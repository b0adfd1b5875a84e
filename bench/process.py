"""A server in a process of its own, and what it uses."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

import psutil


@contextlib.contextmanager
def started(module: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Its URL and process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = ["--log-level", "warning"] * (module == "server")
    arguments = [sys.executable, "-m", module, *flags, "--port", str(port), *quiet]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as child:
        try:
            while not _listening(port):
                if child.poll() is not None:
                    raise SystemExit(f"{module} did not start")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", child.pid
        finally:
            child.terminate()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Usage:
    """CPU seconds, and the peak of resident memory over its start, during a `with` block."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._idle = self._process.memory_info().rss
        self.seconds = -sum(self._process.cpu_times()[:2])
        self.growth = 0

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
        self.seconds += sum(self._process.cpu_times()[:2])

    def _watch(self) -> None:
        while not self._over.wait(0.002):
            self.growth = max(self.growth, self._process.memory_info().rss - self._idle)
