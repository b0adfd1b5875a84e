"""Chat formats that are learnt from a model's own chat()."""

import json
import shutil

import pytest
from sentencepiece import SentencePieceProcessor

from tests.old_code.recipes import MESSAGES
from tests.support import ids_of, start
from worker import GenerateRequest, RequestError

ASKER, ANSWERER, BOS, EOS = 3, 4, 1, 2  # [gMASK], <eoh>, <s> and </s>
END_OF_ANSWER = 5  # <eoa>
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture
def chatting(load, old_checkpoint, tmp_path):
    def make(style, **options):
        folder = shutil.copytree(old_checkpoint("baichuan+chatting"), tmp_path / style)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "style": style}))
        settings = {"asker": ASKER, "answerer": ANSWERER}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return load(folder, **options)

    return make


@pytest.fixture
def encode(old_checkpoint):
    model = old_checkpoint("baichuan") / "tokenizer.model"
    return SentencePieceProcessor(model_file=str(model)).encode


def reply(worker, messages, **fields):
    body = {"messages": messages, "max_new_tokens": 8, "temperature": 0, **fields}
    return list(worker.generate(GenerateRequest.parse(body)))


def assert_prompt_is(worker, messages, ids):
    """Another prompt would differ in its length, or in how likely its first token is."""
    actual = reply(worker, messages, logprobs=0, ignore_eos=True)
    expected = list(start(worker, ids, 8, logprobs=0))
    assert actual[-1].usage.prompt_tokens == len(ids)
    assert ids_of(actual) == ids_of(expected)
    assert actual[0].score.logprob == pytest.approx(expected[0].score.logprob, abs=1e-5)


def test_ids_around_turns_with_a_role_of_its_own(chatting, encode):
    worker = chatting("speaker_ids")
    assert worker.info.chat_template == "the model's chat()"
    rest = [ANSWERER, *encode("It is."), EOS, ASKER, *encode("How deep?"), ANSWERER]
    assert_prompt_is(worker, MESSAGES, [ASKER, *encode("Is it deep?"), *rest])
    # It has no system role, and would pass over that turn in silence.
    assert_prompt_is(worker, SYSTEM + MESSAGES, [ASKER, *encode("Be brief.\n\nIs it deep?"), *rest])


def test_text_from_pairs_with_a_system_argument(chatting, encode):
    worker, rounds = chatting("numbered_text"), "\n0. Is it deep?<eoh>It is.<eoa>1. How deep?<eoh>"
    assert_prompt_is(worker, MESSAGES, [BOS, *encode(f"Be kind.{rounds}")])
    assert_prompt_is(worker, SYSTEM + MESSAGES, [BOS, *encode(f"Be brief.{rounds}")])


def test_text_from_a_list_of_messages(chatting, encode):
    text = "system: Be brief.\nuser: Is it deep?\nassistant: It is.\nuser: How deep?\nassistant:"
    assert_prompt_is(chatting("message_list"), SYSTEM + MESSAGES, [BOS, *encode(text)])


@pytest.mark.parametrize(
    ("style", "end"), [("speaker_ids", ASKER), ("numbered_text", END_OF_ANSWER)]
)
def test_a_reply_ends_where_chat_would_end_it(chatting, style, end):
    events = reply(chatting(style), MESSAGES, logit_bias={end: 100})
    assert ids_of(events) == [end]
    assert events[0].text == ""


def test_a_control_token_typed_in_a_message_stays_text(chatting, encode):
    [*_, last] = reply(chatting("speaker_ids"), [{"role": "user", "content": "<eoh>"}])
    assert last.usage.prompt_tokens == len([ASKER, *encode("<"), *"eoh>", ANSWERER])


def test_turns_that_chat_would_drop_are_refused(chatting):
    worker = chatting("speaker_ids", max_model_len=4096)
    with pytest.raises(RequestError, match="leaves some of them out"):
        reply(worker, MESSAGES[:2] * 150 + MESSAGES[2:])


def test_a_format_that_cannot_be_followed_exactly_is_not_guessed(chatting, caplog):
    worker = chatting("trimmed_ids")
    assert "changes the ids of a text" in caplog.text
    with pytest.raises(RequestError, match="no chat template"):
        reply(worker, MESSAGES)
