"""Structured output, from random weights, which obey nothing but the mask."""

import json
import re

import jsonschema
import pytest

from tests.support import input_processor_of, start
from worker import RequestError

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}


def record(required=None, **properties):
    needed = list(properties) if required is None else required
    return {
        "type": "object",
        "properties": properties,
        "required": needed,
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
    {"type": "string", "format": "uuid"},
    {"type": "string", "minLength": 3, "maxLength": 4},
    {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    {"anyOf": [WORD, record(n=SMALL)]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 9}]},
    record(name=WORD, age=SMALL),
    record(["b"], a=WORD, b={"type": "null"}, c=SMALL),
    record(rows={"type": "array", "items": record(名=WORD), "maxItems": 2}),
    {**record([], next={"$ref": "#"}, n={"$ref": "#/$defs/n"}), "$defs": {"n": SMALL}},
]


def run(worker, count=120, **fields):
    return start(worker, "Answer:", count, temperature=1, top_k=0, ignore_eos=False, **fields)


def outcome(stream):
    events = list(stream)
    return "".join(event.text for event in events), events[-1].finish_reason


def bound_by(schema, strict=True):
    wanted = {"schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": wanted}}


@pytest.fixture(params=["byte-level", "baichuan", "glm4", "phi"])
def worker(request, load, tiny_llama, old_checkpoint):
    if request.param == "byte-level":
        return load(tiny_llama)
    return load(
        old_checkpoint(request.param), runner="generic" if request.param == "glm4" else "auto"
    )


def test_200_sampled_generations_validate(worker):
    # Random weights would as soon write digits for ever, so they are nudged to the end.
    end = {input_processor_of(worker).tokenizer.hf_tokenizer.eos_token_id: 8}
    runs = [
        (schema, run(worker, 400, seed=seed, logit_bias=end, **bound_by(schema)))
        for schema in SCHEMAS
        for seed in range(10)
    ]
    for schema, stream in runs:
        text, reason = outcome(stream)
        assert reason == "stop", text
        jsonschema.validate(json.loads(text), schema)


def test_regex_choice_and_a_cut(worker):
    for seed in range(5):
        for pattern in (r"[a-c]{2} /\d\d?\n\\", r"a\/é|🙂"):
            assert re.fullmatch(pattern, outcome(run(worker, regex=pattern, seed=seed))[0])
        choices = [" yes", " yes, but", '"no"\n', "你"]
        assert outcome(run(worker, choice=choices, seed=seed))[0] in choices
    text, _ = outcome(run(worker, 2, response_format={"type": "json_object"}))
    assert text.startswith("{")
    assert outcome(run(worker, 2, **bound_by(SCHEMAS[10])))[1] == "length"


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "rhyme"}, "rhyme"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, why):
    with pytest.raises(RequestError, match=f"response_format: it cannot be enforced.*{why}"):
        run(server.worker, **bound_by(schema))
