"""Adapters are loaded, replaced and unloaded while the server runs."""

import gc
import threading

import pytest

from tests.live import serving
from tests.support import ids_of, reference_ids, start, wait_for
from tests.worker.lora.test_lora import ALL_LINEAR, load_base, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PROMPT = list(range(10, 50))
COUNT = 12
LONG_COUNT = 300


@pytest.fixture(scope="module")
def trained(small_llama, tmp_path_factory):
    """Return a folder for --lora-dir, and the ids that PEFT generates with each adapter in it."""
    folder = tmp_path_factory.mktemp("root") / "adapters"
    models = {
        None: load_base(small_llama),
        "old": train(small_llama, folder / "old", seed=1, target_modules=["q_proj", "v_proj"]),
        "new": train(small_llama, folder / "new", seed=2, r=8, **ALL_LINEAR),
    }
    expected = {name: reference_ids(model, PROMPT, COUNT) for name, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == len(models)
    (folder / "damaged").mkdir()
    (folder / "damaged" / "adapter_config.json").write_text('{"r": 4}')
    (folder / "damaged" / "adapter_model.safetensors").write_bytes(b"not a tensor")
    (folder.parent / "outside").mkdir()
    (folder / "link").symlink_to(folder.parent / "outside")
    return folder, expected


def load_adapter(live, path, **fields):
    return live.post("/v1/load_lora_adapter", **{"lora_name": "tuned", "lora_path": path, **fields})


def generate(live, model):
    body = {"input_ids": PROMPT, "max_new_tokens": COUNT, "temperature": 0, "ignore_eos": True}
    return [line["token_id"] for line in live.lines(model=model, **body)]


@pytest.mark.parametrize("flags", [{}, {"kernels": "torch"}, {"runner": "generic"}], ids=str)
@pytest.mark.sweep(every=2)
def test_a_running_request_finishes_on_the_weights_that_it_began_with(small_llama, trained, flags):
    folder, expected = trained
    with serving(small_llama, lora_dir=folder, speculation=False, **flags) as live:
        assert load_adapter(live, "old").status_code == 200
        assert generate(live, "tuned") == expected["old"]

        # Its steps are slowed, so that it is still running after all the requests below.
        is_hurried = threading.Event()
        live.tap.before = lambda chunks: len(chunks) == 1 and is_hurried.wait(0.03)
        running = start(live.worker, PROMPT, LONG_COUNT, model="tuned")
        assert load_adapter(live, str(folder / "new"), load_inplace=True).status_code == 200
        assert generate(live, "tuned") == expected["new"]  # It reuses none of the old one's cache.
        assert generate(live, None) == expected[None]
        assert live.post("/v1/unload_lora_adapter", lora_name="tuned").status_code == 200
        assert live.load().running == 1
        is_hurried.set()
        first_ids = ids_of(running)
        assert live.post("/v1/completions", model="tuned", prompt=PROMPT).status_code == 404

        del running
        gc.collect()
        wait_for(lambda: not live.worker.adapter_loader._manager.layers_by_path)
        assert load_adapter(live, "old").status_code == 200
        assert ids_of(start(live.worker, PROMPT, LONG_COUNT, model="tuned")) == first_ids
        assert live.client.get("/info").json()["adapters"] == ["tuned"]


def test_a_bad_request_changes_nothing(small_llama, trained):
    folder, expected = trained
    with serving(small_llama, lora_dir=folder, lora={"tuned": folder / "old"}) as live:
        outside = ["../outside", str(folder.parent / "outside"), "link", "org/hub-id", "a\0"]
        causes_by_path = {**dict.fromkeys(outside, "within --lora-dir"), "damaged": "cannot be"}
        for path, cause in causes_by_path.items():
            response = load_adapter(live, path, load_inplace=True)
            assert response.status_code == 400
            assert cause in response.text
        assert "load_inplace" in load_adapter(live, "new").text
        assert load_adapter(live, "new", lora_name=str(small_llama)).status_code == 400
        assert live.post("/v1/unload_lora_adapter", lora_name="other").status_code == 404
        assert generate(live, "tuned") == expected["old"]


def test_the_routes_are_off_by_default(server):
    response = load_adapter(server, "old")
    assert response.status_code == 404
    assert "--lora-dir" in response.text
