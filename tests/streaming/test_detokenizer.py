"""Text that is decoded a token at a time equals the text that is decoded in one call."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from streaming.detokenizer import Detokenizer
from tests.support import SMOL
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.tokenizer import load_tokenizer
from worker.tokenizer import Tokenizer

TEXTS = st.text(st.sampled_from("the wall.\n  é你好🙂👩‍🔬"), max_size=30)
REPLACEMENT_CHARACTER = "\ufffd"


@pytest.fixture(scope="module", params=["byte-level", "baichuan", "phi", "glm4", "chatglm3"])
def tokenizer(request, old_checkpoint):
    """Each vocabulary size is larger than the tokenizer's own, so the last id is unknown to it."""
    if request.param == "byte-level":
        return Tokenizer(AutoTokenizer.from_pretrained(SMOL), vocab_size=50000)
    checkpoint = Checkpoint.find(str(old_checkpoint(request.param)))
    hf_tokenizer = load_tokenizer(ModelClasses(checkpoint, trusted=True))
    return Tokenizer(hf_tokenizer, vocab_size=448)


def stream_chunks(tokenizer, token_ids, prompt_ids=()):
    """Return the text that each token gives, and then the text of the final flush."""
    detokenizer = Detokenizer(tokenizer.decode, prompt_ids)
    chunks = [detokenizer.feed(token_id) for token_id in token_ids]
    return [*chunks, detokenizer.flush()]


@given(prompt=TEXTS, text=TEXTS)
@example(prompt="the", text=" wall")
@example(prompt="", text="   a")
def test_chunks_join_to_the_whole_text(tokenizer, prompt, text):
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=True)
    token_ids = tokenizer.encode_continuation(text)
    streamed_text = "".join(stream_chunks(tokenizer, token_ids, prompt_ids))
    assert tokenizer.decode(prompt_ids) + streamed_text == tokenizer.decode(prompt_ids + token_ids)


@given(text=TEXTS, num_tokens=st.integers(0, 40))
def test_a_truncated_character_shows_only_in_the_flush(tokenizer, text, num_tokens):
    text = f"a{text}"
    token_ids = tokenizer.encode(text, add_special_tokens=False)[:num_tokens]
    *chunks, flushed = stream_chunks(tokenizer, token_ids)
    assert text.startswith("".join(chunks) + flushed.rstrip(REPLACEMENT_CHARACTER))


def test_unknown_and_special_ids_add_nothing(tokenizer):
    unknown_id = tokenizer.vocab_size - 1
    token_ids = []
    for token_id in tokenizer.encode("the wall 🙂 is", add_special_tokens=False):
        token_ids += [token_id, unknown_id, tokenizer.hf_tokenizer.eos_token_id]
    assert "".join(stream_chunks(tokenizer, token_ids)) == "the wall 🙂 is"


def test_endless_invalid_bytes_are_not_held_forever(tokenizer):
    invalid_id = next(
        token_id for token_id in range(400) if tokenizer.token_bytes(token_id) == b"\x80"
    )
    chunks = stream_chunks(tokenizer, [invalid_id] * 200 + tokenizer.encode_continuation(" the"))
    assert "".join(chunks) == REPLACEMENT_CHARACTER * 200 + " the"
    assert max(map(len, chunks)) < 50
