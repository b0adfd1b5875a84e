"""The server's tests share these fixtures."""

import pytest

from tests.support import input_processor_of
from worker.inputs.renderer import ChatRenderer


@pytest.fixture
def use_template(server, monkeypatch):
    """Return a function that sets the chat template, as --chat-template would, with no restart."""
    input_processor = input_processor_of(server.worker)
    tokenizer = input_processor.tokenizer
    eos_token_ids = {tokenizer.hf_tokenizer.eos_token_id}

    def use(source):
        renderer = ChatRenderer(tokenizer, source, None, eos_token_ids, escape_control_tokens=True)
        monkeypatch.setattr(input_processor, "renderer", renderer)

    return use
