"""Structured output is tested on random weights, which obey nothing but the mask."""

import json
import re

import jsonschema
import pytest

from tests.support import input_processor_of, start
from worker import ModelWorker, RequestError

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
UUID = {"type": "string", "format": "uuid"}


def object_of(required=None, **properties):
    if required is None:
        required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


SCHEMAS = [
    WORD,
    SMALL,
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99},
    {"enum": ["é", "你好", 3, None, 'a"b']},
    {"const": {"a": [1, 2]}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    UUID,
    {"type": "string", "minLength": 3, "maxLength": 4},
    {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    {"anyOf": [WORD, object_of(n=SMALL)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    object_of(name=WORD, age=SMALL),
    object_of(["b"], a=WORD, b={"type": "null"}, c=SMALL),
    object_of(rows={"type": "array", "items": object_of(名=WORD), "maxItems": 2}),
    {**object_of([], next={"$ref": "#"}, n={"$ref": "#/$defs/n"}), "$defs": {"n": SMALL}},
]


def sample(worker, max_tokens=120, **fields):
    return start(worker, "Answer:", max_tokens, temperature=1, top_k=0, ignore_eos=False, **fields)


def text_and_finish_reason(stream):
    events = list(stream)
    return "".join(event.text for event in events), events[-1].finish_reason


def sampled_text(worker, **fields):
    text, _ = text_and_finish_reason(sample(worker, **fields))
    return text


def strict_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}


@pytest.fixture(scope="module", params=["byte-level", "baichuan", "glm4", "phi"])
def worker(request, tiny_llama, old_checkpoint):
    """Yield a worker for each kind of tokenizer."""
    path = tiny_llama if request.param == "byte-level" else old_checkpoint(request.param)
    runner = "generic" if request.param == "glm4" else "auto"
    with ModelWorker(path, "float32", "cpu", runner=runner) as loaded:
        yield loaded


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 10), marks=pytest.mark.extended)], ids=str
)
def test_sampled_generations_validate(worker, seeds):
    # Random weights would as soon write digits for ever, so they are nudged to the end.
    favor_end = {input_processor_of(worker).tokenizer.hf_tokenizer.eos_token_id: 8}
    runs = []
    for schema in SCHEMAS:
        for seed in seeds:
            stream = sample(
                worker, 400, seed=seed, logit_bias=favor_end, response_format=strict_format(schema)
            )
            runs.append((schema, stream))
    for schema, stream in runs:
        text, finish_reason = text_and_finish_reason(stream)
        assert finish_reason == "stop", text
        jsonschema.validate(json.loads(text), schema)


def test_regex_choice_and_the_token_limit(worker):
    choices = [" yes", " yes, but", '"no"\n', "你"]
    for seed in range(5):
        for pattern in (r"[a-c]{2} /\d\d?\n\\", r"a\/é|🙂"):
            assert re.fullmatch(pattern, sampled_text(worker, regex=pattern, seed=seed))
        assert sampled_text(worker, choice=choices, seed=seed) in choices
    text = sampled_text(worker, max_tokens=2, response_format={"type": "json_object"})
    assert text.startswith("{")
    stream = sample(worker, max_tokens=2, response_format=strict_format(UUID))
    _, finish_reason = text_and_finish_reason(stream)
    assert finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "rhyme"}, "rhyme"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, reason):
    with pytest.raises(RequestError, match=f"response_format: it cannot be enforced.*{reason}"):
        sample(server.worker, response_format=strict_format(schema))
