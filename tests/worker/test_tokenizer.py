"""The tokenizer wrapper finds special tokens wherever a tokenizer class lists them."""

from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support import SMOL
from worker.tokenizer import Tokenizer

PRIVATE_SPECIAL_TOKENS = {" two": 827}


@pytest.fixture(scope="module")
def hf_tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.parametrize(
    ("attribute", "value"),
    [
        ("special_tokens", PRIVATE_SPECIAL_TOKENS),
        ("tokenizer", SimpleNamespace(special_tokens=PRIVATE_SPECIAL_TOKENS)),
    ],
    ids=["in the tokenizer", "in an inner tokenizer"],
)
def test_special_tokens_in_a_private_table_are_skipped(hf_tokenizer, monkeypatch, attribute, value):
    monkeypatch.setitem(vars(hf_tokenizer), attribute, value)
    tokenizer = Tokenizer(hf_tokenizer, len(hf_tokenizer))
    token_ids = tokenizer.encode("one two three", add_special_tokens=False)
    assert tokenizer.decode(token_ids) == "one three"
