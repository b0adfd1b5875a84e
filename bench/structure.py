"""Time the search for a model's structure at real sizes, from published configs and no weights."""

import argparse
import json
import logging
import tempfile
import time
from pathlib import Path

import torch

from bench.published_shapes import model_names, published_config
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.introspection import declared_context
from worker.model.spec import UnsupportedError, describe
from worker.model.tracing.meta_parameters import parameters_on_meta
from worker.model.tracing.structure import trace_structure

_MAX_SECONDS = 30  # The benchmark fails if a search takes longer.
_PROBE_TOKEN_IDS = list(range(17, 10, -1))
_DEFAULT_MODELS = ["meta-llama/Llama-3.1-8B", "Qwen/Qwen3-30B-A3B"]


def time_search(name: str) -> float:
    """Print what the search finds for a published model, and return its CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(published_config(name)))
        classes = ModelClasses(Checkpoint.find(folder), trusted=False)
    with parameters_on_meta():
        model = classes.model_class(classes.config)
    context = declared_context(classes.config.get_text_config())
    assert context is not None

    start = time.process_time()
    try:
        with torch.inference_mode():
            new_cache = classes.cache_factory(model)
            decoder = trace_structure(model, classes.config, new_cache, _PROBE_TOKEN_IDS, context)
        outcome = describe(decoder)
    except UnsupportedError as error:
        outcome = f"not fused, because {error}"
    seconds = time.process_time() - start
    print(f"{name}: {seconds:.1f} CPU seconds, {outcome}", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=_DEFAULT_MODELS, help="hub ids")
    parser.add_argument("--all", action="store_true", help="take every model in published_configs/")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    names = model_names() if arguments.all else arguments.names
    if max(map(time_search, names)) > _MAX_SECONDS:
        raise SystemExit(f"A search took more than {_MAX_SECONDS} seconds.")


if __name__ == "__main__":
    main()
