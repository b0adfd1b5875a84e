"""Starting from the cache, against a hub on loopback that misbehaves."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import save

from tests.support import PATIENCE, input_processor_of, save_tiny
from worker import LoadError

NAME, FIRST, SECOND = "well/model", "1" * 40, "2" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.silent:
            hub.over.wait(PATIENCE)
            hub.waited_out = not hub.over.is_set()
            return
        path = self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        tree = [
            {"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in hub.files.items()
        ]
        info = {"id": NAME, "sha": hub.commit, "siblings": [{"rfilename": n} for n in hub.files]}
        data = (
            hub.files.get(name) if name else json.dumps(tree if "/tree/" in path else info).encode()
        )
        self.send_response(403 if hub.down or name == hub.broken else 200 if data else 404)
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
def hub(tmp_path, monkeypatch):
    folder, _ = save_tiny(tmp_path / "saved", "llama")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.files["onnx/config.json"] = b"{}"
        server.commit, server.broken, server.over = FIRST, None, threading.Event()
        server.silent = server.down = server.waited_out = False
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


def test_a_hub_that_never_answers(load, hub):
    load(NAME)
    hub.silent = True
    assert load(NAME).info.revision == FIRST
    assert not hub.waited_out


@pytest.mark.parametrize("missing", ["onnx/config.json", "generation_config.json"])
def test_offline_only_the_files_that_matter_count(load, hub, monkeypatch, missing):
    snapshot_download(NAME, ignore_patterns=[missing])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if missing.startswith("onnx"):
        assert load(NAME).info.revision == FIRST
    else:
        with pytest.raises(LoadError, match="the hub did not provide"):
            load(NAME)


@pytest.mark.parametrize("broken", ["model.safetensors", "tokenizer.json"])
def test_an_update_counts_only_once_it_is_whole(load, hub, caplog, broken):
    load(NAME)
    hub.commit, hub.broken = SECOND, broken
    assert load(NAME).info.revision == FIRST
    assert f"Using the cached {NAME} at {FIRST}" in caplog.text
    hub.down = True
    assert load(NAME).info.revision == FIRST
    hub.down, hub.broken = False, None
    assert load(NAME).info.revision == SECOND
    hub.down = True
    assert load(NAME).info.revision == SECOND


def test_another_programs_half_update(load, hub):
    load(NAME)
    hub.commit = SECOND
    snapshot_download(NAME, allow_patterns="*.json")
    hub.down = True
    assert load(NAME).info.revision == FIRST


@pytest.mark.parametrize("revision", ["float16", FIRST])
def test_another_revision_never_stands_in(load, hub, tmp_path, revision):
    load(NAME, revision=revision)
    hub.commit = SECOND
    snapshot_download(NAME, allow_patterns="*.json")
    hub.down = True
    with pytest.raises(LoadError, match="did not provide the weights"):
        load(NAME)
    assert load(NAME, revision=FIRST).info.revision == FIRST
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(LoadError, match="its revision float16"):
        load(NAME, revision="float16")


@pytest.mark.parametrize("whole", [False, True])
def test_an_adapter_on_the_hub(load, hub, tmp_path, whole):
    """Beside a whole model, it is a leftover."""
    pair = {"lm_head.lora_A.weight": torch.eye(64)[:1], "lm_head.lora_B.weight": torch.eye(384, 1)}
    settings = {"base_model_name_or_path": str(tmp_path / "saved"), "lora_alpha": 9}
    hub.files = hub.files if whole else {}
    hub.files["adapter_config.json"] = json.dumps(settings).encode()
    hub.files["adapter_model.safetensors"] = save(pair)
    for down in (False, True):
        hub.down = down
        worker = load(NAME)
        assert (worker.info.revision, input_processor_of(worker).adapter) == (FIRST, int(not whole))
