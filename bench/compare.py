"""Measure servers that are already running, a round on each in turn, and print the medians.

    python -m bench.compare ours=http://127.0.0.1:10000/generate_stream \\
        peer=http://127.0.0.1:8080/v1/completions --cases 1-client 16-clients
"""

import argparse
import asyncio
import json
import operator
import random
import statistics
from urllib.parse import urlsplit

import psutil

from bench.cases import CASES, Figures, random_prompt
from bench.client import Target

# Compute threads spin for a while after their work, and would slow down the next server's round.
_COOL_DOWN_SECONDS = 0.2


def parse_target(text: str) -> Target:
    """Parse `NAME=URL`, which may be followed by a space and a JSON object of extra fields."""
    name, _, url_and_fields = text.partition("=")
    url, _, extra_fields = url_and_fields.partition(" ")
    pid = _find_listening_pid(urlsplit(url).port)
    return Target(name, url, json.loads(extra_fields or "{}"), pid)


def _find_listening_pid(port: int | None) -> int | None:
    try:
        connections = psutil.net_connections("tcp")
    except psutil.AccessDenied:
        return None
    for connection in connections:
        is_listening = connection.status == psutil.CONN_LISTEN
        if is_listening and connection.laddr and connection.laddr.port == port:
            return connection.pid
    return None


async def compare(targets: list[Target], cases: list[str], rounds: int) -> None:
    """Warm up each target, and then run each case and print its results."""
    rng = random.Random()
    for target in targets:
        await target.generate(random_prompt(8, rng), max_tokens=4)
    for case in cases:
        rounds_by_target: dict[str, list[Figures]] = {target.name: [] for target in targets}
        for _ in range(rounds):
            for target in targets:
                figures = await CASES[case](target, rng)
                if target.pid:
                    figures["resident MB"] = psutil.Process(target.pid).memory_info().rss / 1e6
                rounds_by_target[target.name].append(figures)
                await asyncio.sleep(_COOL_DOWN_SECONDS)
        _print_results(case, rounds_by_target)


def _print_results(case: str, rounds_by_target: dict[str, list[Figures]]) -> None:
    """Print each target's medians, and how its headline figure compares with the first target's.

    The ratio is given twice: that of the two medians, and the median of each round's own ratio.
    """
    first_headlines: list[float] = []
    for target_name, rounds in rounds_by_target.items():
        medians = []
        for figure_name in rounds[0]:
            median = statistics.median(figures[figure_name] for figures in rounds)
            medians.append(f"{figure_name} {median:.4g}")

        headline_name = next(iter(rounds[0]))
        headlines = [figures[headline_name] for figures in rounds]
        first_headlines = first_headlines or headlines
        ratio = statistics.median(first_headlines) / statistics.median(headlines)
        ratio_by_round = statistics.median(map(operator.truediv, first_headlines, headlines))
        print(
            f"{case:<12} {target_name:<17} {', '.join(medians)} "
            f"(rounds {min(headlines):.4g} to {max(headlines):.4g}; "
            f"first/this {ratio:.2f}, by round {ratio_by_round:.2f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "targets",
        nargs="+",
        type=parse_target,
        help="NAME=URL, optionally followed by a space and JSON fields to add to each request",
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    asyncio.run(compare(arguments.targets, arguments.cases, arguments.rounds))


if __name__ == "__main__":
    main()
