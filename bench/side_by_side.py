"""Start Tokenwell and the thread-per-request baseline on one device, and compare them."""

import argparse
import asyncio
import contextlib
from collections.abc import Iterator

from bench.client import Target
from bench.compare import compare
from bench.process import started


@contextlib.contextmanager
def target(module: str, dtype: str, device: str) -> Iterator[Target]:
    with started(module, "--dtype", dtype, "--device", device) as (url, pid):
        name = f"{'tokenwell' if module == 'server' else 'baseline'} {dtype}"
        yield Target(name, f"{url}/generate_stream", pid=pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with target("server", "int4", arguments.device) as ours:
        for case, dtype in (("1-client", "int4"), ("16-clients", "float32")):
            with target("bench.baseline", dtype, arguments.device) as baseline:
                asyncio.run(compare([ours, baseline], [case], arguments.rounds))


if __name__ == "__main__":
    main()
