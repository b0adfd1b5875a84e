"""A data set calibrates on its text, and not on its JSON."""

import json

import pytest
from transformers import AutoTokenizer

from worker import LoadError
from worker.calibration.calibration_file import read_calibration_text
from worker.calibration.passages import read_passages

TEXTS = [f'Well {number} is "dry".\n井\u2028水' for number in range(40)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
UNESCAPED_JSONL = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
CHAT = [
    {"role": "User", "content": [{"type": "text", "text": "Is it dry?"}]},
    {"role": "assistant", "content": "No."},
]


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return AutoTokenizer.from_pretrained(tiny_llama)


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.txt", JSONL.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a", UNESCAPED_JSONL.encode("utf-8-sig")),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.json", json.dumps(TEXTS).encode()),
    ],
    ids=["plain", "windows", "unescaped", "array", "strings"],
)
def test_records_give_the_passages_of_their_text(tmp_path, tokenizer, name, raw):
    (tmp_path / name).write_bytes(raw)
    (tmp_path / "prose").write_text("\n\n".join(TEXTS), "utf-8")
    expected = read_passages(tmp_path / "prose", tokenizer, count=5, length=16)
    assert read_passages(tmp_path / name, tokenizer, count=5, length=16) == expected


def test_messages_are_written_in_the_chat_template(tmp_path, tokenizer):
    (tmp_path / "a").write_text(json.dumps({"messages": CHAT}))
    assert read_calibration_text(tmp_path / "a", tokenizer, max_records=9).endswith(
        "<|im_start|>user\nIs it dry?<|im_end|>\n<|im_start|>assistant\nNo.<|im_end|>\n"
    )
    assert read_calibration_text(tmp_path / "a", object(), max_records=9) == "Is it dry?\n\nNo."


def test_a_large_data_set_is_sampled_from_end_to_end(tmp_path):
    (tmp_path / "a").write_text(JSONL)
    assert read_calibration_text(tmp_path / "a", None, max_records=4) == "\n\n".join(TEXTS[::10])


@pytest.mark.parametrize(
    "text", ["[1] [2] A well.", '{"a": 1} is JSON.', "1984\n2001\nFilms", "{x"]
)
def test_prose_that_starts_like_json_is_prose(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read_calibration_text(tmp_path / "a.txt", None, max_records=9) == text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", JSONL[:-9], "not valid JSON.*line 40"),
        ("a.jsonl", "{'text': 'a'}", "not valid JSON.*line 1"),
        ("a", '{"text": "a"}\n{"question": "b"}', "record 2: .*\"messages\".* it has 'question'"),
        ("a", '{"messages": [{"from": "human"}]}', 'record 1: each message needs a "role"'),
    ],
    ids=["cut", "python", "keys", "roles"],
)
def test_other_json_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(LoadError, match=message):
        read_calibration_text(tmp_path / name, None, max_records=99)
