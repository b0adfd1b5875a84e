"""Measure running servers side by side, a round of each in turn. Prints medians.

    python -m bench.compare ours=http://127.0.0.1:10000/generate_stream \\
        peer=http://127.0.0.1:8080/v1/completions --cases 1-client 16-clients
"""

import argparse
import asyncio
import json
import random
import statistics
from urllib.parse import urlsplit

import psutil

from bench.cases import CASES, Figures, prompt_of
from bench.client import Target


def parse_target(text: str) -> Target:
    """NAME=URL, optionally followed by a space and JSON fields to add to each request."""
    name, _, rest = text.partition("=")
    url, _, extra = rest.partition(" ")
    return Target(name, url, json.loads(extra or "{}"), _listening_process(urlsplit(url).port))


def _listening_process(port: int | None) -> int | None:
    try:
        listening = [c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
    except psutil.AccessDenied:
        return None
    return next((c.pid for c in listening if c.laddr and c.laddr.port == port), None)


async def compare(targets: list[Target], cases: list[str], rounds: int) -> None:
    rng = random.Random()
    for target in targets:
        await target.generate(prompt_of(8, rng), 4)
    for case in cases:
        results: dict[str, list[Figures]] = {target.name: [] for target in targets}
        for _ in range(rounds):
            for target in targets:
                figures = await CASES[case](target, rng)
                if target.pid:
                    figures["resident MB"] = psutil.Process(target.pid).memory_info().rss / 1e6
                results[target.name].append(figures)
                await asyncio.sleep(0.2)  # its threads stop spinning
        _report(case, results)


def _report(case: str, results: dict[str, list[Figures]]) -> None:
    first = None
    for name, rounds in results.items():
        medians = {key: statistics.median(r[key] for r in rounds) for key in rounds[0]}
        headline = [next(iter(r.values())) for r in rounds]
        first = first or statistics.median(headline)
        spread = f"{min(headline):.4g} to {max(headline):.4g}"
        figures = ", ".join(f"{key} {value:.4g}" for key, value in medians.items())
        ratio = first / statistics.median(headline)
        print(
            f"{case:<12} {name:<17} {figures} (rounds {spread}; first/this {ratio:.2f})", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("targets", nargs="+", type=parse_target, help=parse_target.__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    asyncio.run(compare(arguments.targets, arguments.cases, arguments.rounds))


if __name__ == "__main__":
    main()
