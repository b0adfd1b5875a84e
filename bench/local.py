"""Run a server on a thread of this process, and make a tiny model for it to serve."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from server.commands.serve import DrainingServer, bind_socket
from server.http.state import ServerState
from server.model_list import settings_of_each_model
from server.settings import Settings
from worker import ModelWorker
from worker.options import DEFAULT_MODEL
from worker.sharing import SharedResources


def save_tiny_model(folder: str) -> None:
    """Save a Llama whose compute time is negligible, with a real tokenizer and chat template."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.15,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def local_server(model: object, **flags: Any) -> Iterator[tuple[ModelWorker, DrainingServer, str]]:
    """Start a server on a free port, and yield its first worker, the server itself and its URL."""
    defaults: dict[str, Any] = {"dtype": "float32", "device": "cpu", "port": 0}
    if model is not None:  # Otherwise `models_config` lists the models.
        defaults["model_path"] = model
    settings = Settings(**(defaults | flags))
    with contextlib.ExitStack() as stack:
        shared = SharedResources()
        models = []
        for own in settings_of_each_model(settings):
            worker = stack.enter_context(ModelWorker(**own.worker_options(), shared=shared))
            models.append((worker, own))
        server = DrainingServer(ServerState(models, settings))
        listener = bind_socket(settings)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.01)
            yield models[0][0], server, url
        finally:
            server.should_exit = True
            thread.join()
