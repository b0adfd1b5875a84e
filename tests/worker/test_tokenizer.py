import pytest
from transformers import AutoTokenizer

from tests.support import SMOL
from worker.tokenizer import Tokenizer


@pytest.mark.parametrize("where", ["itself", "an inner tokenizer"])
def test_control_tokens_that_a_class_keeps_to_itself(where):
    hf_tokenizer = AutoTokenizer.from_pretrained(SMOL)
    own = {"special_tokens": {" two": 827}}
    vars(hf_tokenizer).update(own if where == "itself" else {"tokenizer": type("Inner", (), own)})
    tokenizer = Tokenizer(hf_tokenizer, len(hf_tokenizer))
    assert tokenizer.decode(tokenizer.encode("one two three", False)) == "one three"
