"""A cached model keeps starting when the hub misbehaves. The hub here runs on loopback."""

import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import save

from tests.support import PATIENCE, input_processor_of, save_tiny
from worker import LoadError
from worker.loading import checkpoint

pytestmark = pytest.mark.slow

NAME = "well/model"
FIRST_COMMIT = "1" * 40
SECOND_COMMIT = "2" * 40


class FakeHub(ThreadingHTTPServer):
    """This server has one repository, and its attributes make it fail in several ways."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files = files
        self.commit = FIRST_COMMIT
        self.forbidden_file = None
        self.down = False  # Every request is refused.
        self.silent = False  # No request is answered until the test ends.
        self.waited_out = False  # A request outlasted the silence.
        self.test_ended = threading.Event()

    def describe(self, path):
        """Return the answer to an API request for the file tree, or for the model's details."""
        if "/tree/" not in path:
            siblings = [{"rfilename": name} for name in self.files]
            return {"id": NAME, "sha": self.commit, "siblings": siblings}
        tree = []
        for name, content in self.files.items():
            tree.append({"type": "file", "path": name, "size": len(content), "oid": "0"})
        return tree


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.silent:
            hub.waited_out = not hub.test_ended.wait(PATIENCE)
            return
        path, _, _ = self.path.partition("?")
        _, _, revision_and_file = path.partition("/resolve/")
        _, _, file = revision_and_file.partition("/")
        data = hub.files.get(file) if file else json.dumps(hub.describe(path)).encode()
        if hub.down or file == hub.forbidden_file:
            self.send_response(403)
        else:
            self.send_response(200 if data else 404)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("X-Error-Code", "" if data else "EntryNotFound")
        self.send_header("ETag", hashlib.sha1(hub.commit.encode() + (data or b"")).hexdigest())
        self.send_header("Content-Length", str(len(data or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def load(load):
    """Load without the start-up checks, which have nothing to do with the hub."""
    return partial(load, startup_checks=False)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path / "saved", "llama")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files["onnx/config.json"] = b"{}"
    with FakeHub(files) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.test_ended.set()
        server.shutdown()


def test_a_hub_that_never_answers(load, hub, monkeypatch):
    load(NAME)
    monkeypatch.setattr(checkpoint, "HUB_TIMEOUT_IF_CACHED", 0.2)
    monkeypatch.setattr(checkpoint, "HUB_TIMEOUT", 2 * PATIENCE)
    hub.silent = True
    assert load(NAME).info.revision == FIRST_COMMIT
    assert not hub.waited_out


@pytest.mark.parametrize("missing", ["onnx/config.json", "generation_config.json"])
def test_offline_only_the_files_that_matter_count(load, hub, monkeypatch, missing):
    snapshot_download(NAME, ignore_patterns=[missing])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if missing.startswith("onnx"):
        assert load(NAME).info.revision == FIRST_COMMIT
    else:
        with pytest.raises(LoadError, match="the hub did not provide"):
            load(NAME)


@pytest.mark.parametrize("broken", ["model.safetensors", "tokenizer.json"])
def test_an_update_counts_only_once_it_is_whole(load, hub, caplog, broken):
    load(NAME)
    hub.commit = SECOND_COMMIT
    hub.forbidden_file = broken
    assert load(NAME).info.revision == FIRST_COMMIT
    assert f"Using the cached {NAME} at {FIRST_COMMIT}" in caplog.text
    hub.down = True
    assert load(NAME).info.revision == FIRST_COMMIT
    hub.down = False
    hub.forbidden_file = None
    assert load(NAME).info.revision == SECOND_COMMIT
    hub.down = True
    assert load(NAME).info.revision == SECOND_COMMIT


def test_another_programs_half_update(load, hub):
    load(NAME)
    hub.commit = SECOND_COMMIT
    snapshot_download(NAME, allow_patterns="*.json")
    hub.down = True
    assert load(NAME).info.revision == FIRST_COMMIT


@pytest.mark.parametrize("revision", ["float16", FIRST_COMMIT])
def test_another_revision_never_stands_in(load, hub, tmp_path, revision):
    load(NAME, revision=revision)
    hub.commit = SECOND_COMMIT
    snapshot_download(NAME, allow_patterns="*.json")
    hub.down = True
    with pytest.raises(LoadError, match="did not provide the weights"):
        load(NAME)
    assert load(NAME, revision=FIRST_COMMIT).info.revision == FIRST_COMMIT
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(LoadError, match="its revision float16"):
        load(NAME, revision="float16")


@pytest.mark.parametrize("has_whole_model", [False, True])
def test_an_adapter_on_the_hub(load, hub, tmp_path, has_whole_model):
    """An adapter beside the weights of a whole model is ignored."""
    lora = {"lm_head.lora_A.weight": torch.eye(64)[:1], "lm_head.lora_B.weight": torch.eye(384, 1)}
    settings = {"base_model_name_or_path": str(tmp_path / "saved"), "lora_alpha": 9}
    if not has_whole_model:
        hub.files = {}
    hub.files["adapter_config.json"] = json.dumps(settings).encode()
    hub.files["adapter_model.safetensors"] = save(lora)
    for down in (False, True):
        hub.down = down
        worker = load(NAME)
        assert worker.info.revision == FIRST_COMMIT
        assert input_processor_of(worker).adapter_index == (0 if has_whole_model else 1)
