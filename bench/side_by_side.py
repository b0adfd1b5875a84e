"""Start Tokenwell and the thread-per-request baseline on one device, and compare them."""

import argparse
import asyncio
import contextlib
from collections.abc import Iterator

from bench.client import Target
from bench.compare import compare
from bench.process import server_process

_BASELINE_DTYPE_BY_CASE = {"1-client": "int4", "16-clients": "float32"}


@contextlib.contextmanager
def running_target(name: str, module: str, dtype: str, device: str) -> Iterator[Target]:
    """Start the server in `module`, and yield it as a target for `compare`."""
    with server_process(module, "--dtype", dtype, "--device", device) as server:
        yield Target(f"{name} {dtype}", f"{server.url}/generate_stream", pid=server.pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with running_target("tokenwell", "server", "int4", arguments.device) as tokenwell:
        for case, dtype in _BASELINE_DTYPE_BY_CASE.items():
            with running_target("baseline", "bench.baseline", dtype, arguments.device) as baseline:
                asyncio.run(compare([tokenwell, baseline], [case], arguments.rounds))


if __name__ == "__main__":
    main()
