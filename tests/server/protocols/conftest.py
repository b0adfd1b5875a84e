import pytest

from tests.support import intake_of
from worker.intake.chat import Chat


@pytest.fixture
def use_template(server, monkeypatch):
    """As --chat-template would, without another start."""
    intake = intake_of(server.worker)
    ends = {intake.codec.tokenizer.eos_token_id}
    return lambda source: monkeypatch.setattr(
        intake, "chat", Chat(intake.codec, source, None, ends, literal=True)
    )
