"""Start Tokenwell and the thread-per-request baseline on one device, and compare them."""

import argparse
import asyncio
import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from bench.client import Target
from bench.compare import compare


@contextlib.contextmanager
def started(module: str, dtype: str, device: str) -> Iterator[Target]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--dtype", dtype, "--device", device, "--port", str(port)]
    quiet = ["--log-level", "warning"] * (module == "server")
    with subprocess.Popen([sys.executable, "-m", module, *flags, *quiet]) as child:
        try:
            while not _listening(port):
                if child.poll() is not None:
                    raise SystemExit(f"{module} did not start")
                time.sleep(0.5)
            name = f"{'tokenwell' if module == 'server' else 'baseline'} {dtype}"
            yield Target(name, f"http://127.0.0.1:{port}/generate_stream", pid=child.pid)
        finally:
            child.terminate()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with started("server", "int4", arguments.device) as ours:
        for case, dtype in (("1-client", "int4"), ("16-clients", "float32")):
            with started("bench.baseline", dtype, arguments.device) as baseline:
                asyncio.run(compare([ours, baseline], [case], arguments.rounds))


if __name__ == "__main__":
    main()
