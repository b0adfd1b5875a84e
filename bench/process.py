"""Run a server in a process of its own, and measure the CPU time and memory that it uses."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import psutil

_SAMPLING_INTERVAL_SECONDS = 0.002


@dataclass(frozen=True)
class ServerProcess:
    """A server process listens on this port of the loopback address."""

    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextlib.contextmanager
def server_process(module: str, *flags: str) -> Iterator[ServerProcess]:
    """Run `python -m MODULE` on a free port, wait until it listens, and stop it afterwards."""
    port = _find_free_port()
    command = [sys.executable, "-m", module, *flags, "--port", str(port)]
    if module == "server":
        command += ["--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        try:
            while not _is_listening(port):
                if child.poll() is not None:
                    raise SystemExit(f"{module} did not start")
                time.sleep(0.02)
            yield ServerProcess(port, child.pid)
        finally:
            child.terminate()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class ResourceMonitor:
    """A monitor measures a process's CPU time and growth in resident memory in a `with` block."""

    def __init__(self, pid: int) -> None:
        self.cpu_seconds = 0.0
        self.peak_growth_bytes = 0
        self._process = psutil.Process(pid)
        self._initial_rss = self._process.memory_info().rss
        self._initial_cpu_seconds = self._total_cpu_seconds()
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._sample_memory)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._sampler.join()
        self.cpu_seconds = self._total_cpu_seconds() - self._initial_cpu_seconds

    def _total_cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    def _sample_memory(self) -> None:
        while not self._stopped.wait(_SAMPLING_INTERVAL_SECONDS):
            growth = self._process.memory_info().rss - self._initial_rss
            self.peak_growth_bytes = max(self.peak_growth_bytes, growth)
