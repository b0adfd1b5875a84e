"""Serve a small random checkpoint of each published config, and compare with `generate`.

One prompt is longer than the model's sliding window and its original context.
"""

import argparse
import tempfile
from pathlib import Path

from bench.architectures import Result, examine_checkpoint, sweep
from bench.published_shapes import (
    load_with_transformers,
    longest_threshold,
    model_names,
    save_random,
    shrunk_config,
)

_TOKENS_PAST_THRESHOLD = 40


def examine(name: str) -> Result:
    config = shrunk_config(name)
    with tempfile.TemporaryDirectory() as folder:
        save_random(config, Path(folder))
        model = load_with_transformers(Path(folder))
        length = longest_threshold(config) + _TOKENS_PAST_THRESHOLD
        return examine_checkpoint(name, folder, model, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=model_names(), help="hub ids")
    sweep(examine, parser.parse_args().names)


if __name__ == "__main__":
    main()
