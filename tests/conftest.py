import contextlib
import functools
import gc
import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The disk cache of a test run is its own, and is removed at its end.
_ASSETS = tempfile.TemporaryDirectory(prefix="tokenwell-tests-")
os.environ["HF_ASSETS_CACHE"] = _ASSETS.name
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # Compute threads spin, so two test processes must not share a core.
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(os.environ["PYTEST_XDIST_WORKER"][2:]) :: count] or cores)

import pytest
import torch

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")

from bench import published_shapes
from tests import support
from tests.old_code import recipes
from worker import ModelWorker

with contextlib.suppress(ImportError):  # the GPU's tests do without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_finish():
    """Each worker collects when it loads and when it closes, and the SDKs have many objects."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports what was frozen as leaks


def pytest_collection_modifyitems(items):
    for item in items:
        if {"smol_server", "app_server"} & set(item.fixturenames):  # They have real weights.
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def old_checkpoint(tmp_path_factory):
    root = tmp_path_factory.mktemp("old")
    return lambda name: root / name if (root / name).exists() else recipes.build(name, root / name)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Return a model with random weights, and a real tokenizer and chat template."""
    return support.save_tiny(tmp_path_factory.mktemp("tiny"), "llama", real_tokenizer=True)[0]


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    """Return a random model with 384 tokens. It loads much faster than `tiny_llama`."""
    return support.save_tiny(tmp_path_factory.mktemp("small"), "llama")[0]


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Return a function that gives a small checkpoint of a published config, by its hub id."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp("published")
        config = published_shapes.shrunk_config(name, short_contexts=True)
        published_shapes.save_random(config, folder)
        return folder

    return build


@pytest.fixture
def load():
    """Return a function that makes a ModelWorker, which is closed after the test."""
    workers = []

    def make(path, dtype="float32", device="cpu", **options):
        workers.append(ModelWorker(path, dtype, device, **options))
        return workers[-1]

    yield make
    for worker in workers:
        worker.close()


@pytest.fixture(scope="session")
def _shared_server(tiny_llama):
    from tests.live import serving  # not above: the GPU's tests need none of the server's packages

    with serving(tiny_llama) as live:
        yield live


@pytest.fixture
def server(_shared_server):
    """Return a real uvicorn over the tiny model. A test must leave it idle, with no page held."""
    yield _shared_server
    _shared_server.tap.reset()
    _shared_server.wait_until_idle()


@pytest.fixture(scope="session")
def smol_server():
    from tests.live import serving

    with serving(support.SMOL) as live:
        yield live


@pytest.fixture(scope="session")
def app_server():
    """Return a server with a real chat model, embedder and reranker."""
    from tests.live import serving

    with serving(support.SMOL, more_models=[support.EMBEDDER, support.RERANKER]) as live:
        yield live


@pytest.fixture(scope="session")
def multimodal(tmp_path_factory):
    """Return a small Qwen3-VL with random weights."""
    from tests.multimodal_models import save_multimodal

    return save_multimodal("Qwen/Qwen3-VL-2B-Instruct", tmp_path_factory.mktemp("multimodal"))
