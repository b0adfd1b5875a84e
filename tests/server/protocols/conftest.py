import pytest

from tests.support import input_processor_of
from worker.inputs.renderer import ChatRenderer


@pytest.fixture
def use_template(server, monkeypatch):
    """As --chat-template would, without another start."""
    input_processor = input_processor_of(server.worker)
    ends = {input_processor.tokenizer.hf_tokenizer.eos_token_id}
    return lambda source: monkeypatch.setattr(
        input_processor,
        "chat",
        ChatRenderer(input_processor.tokenizer, source, None, ends, literal=True),
    )
