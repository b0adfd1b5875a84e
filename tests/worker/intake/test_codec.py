import pytest
from transformers import AutoTokenizer

from tests.support import SMOL
from worker.intake.codec import Codec


@pytest.mark.parametrize("where", ["itself", "an inner tokenizer"])
def test_control_tokens_that_a_class_keeps_to_itself(where):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    own = {"special_tokens": {" two": 827}}
    vars(tokenizer).update(own if where == "itself" else {"tokenizer": type("Inner", (), own)})
    codec = Codec(tokenizer, len(tokenizer))
    assert codec.decode(codec.encode("one two three", False)) == "one three"
