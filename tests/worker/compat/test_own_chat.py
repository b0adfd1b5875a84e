"""A model with no chat template gets the chat format that its own `chat()` builds."""

import json
import shutil

import pytest
from sentencepiece import SentencePieceProcessor

from tests.old_code.recipes import MESSAGES
from tests.support import ids_of, start
from worker import GenerateRequest, ModelWorker, RequestError

BOS = 1  # <s>
EOS = 2  # </s>
USER = 3  # [gMASK]
ASSISTANT = 4  # <eoh>
END_OF_ANSWER = 5  # <eoa>
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture(scope="module")
def checkpoint_with_style(old_checkpoint, tmp_path_factory):
    """Return a function that makes a checkpoint with one of the styles in quirks/chatting.py."""

    def make(style):
        folder = tmp_path_factory.mktemp(style)
        shutil.copytree(old_checkpoint("baichuan+chatting"), folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "style": style}))
        settings = {"asker": USER, "answerer": ASSISTANT}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return make


@pytest.fixture(scope="module")
def worker_with_style(checkpoint_with_style):
    """Return a function that gives a style's worker, which is loaded only once."""
    workers = {}

    def get_worker(style):
        if style not in workers:
            workers[style] = ModelWorker(checkpoint_with_style(style), "float32", "cpu")
        return workers[style]

    yield get_worker
    for worker in workers.values():
        worker.close()


@pytest.fixture
def encode(old_checkpoint):
    model = old_checkpoint("baichuan") / "tokenizer.model"
    return SentencePieceProcessor(model_file=str(model)).encode


def reply(worker, messages, **fields):
    body = {"messages": messages, "max_new_tokens": 8, "temperature": 0, **fields}
    return list(worker.generate(GenerateRequest.parse(body)))


def assert_prompt_is(worker, messages, ids):
    """Check the prompt indirectly: another would differ in length or in its first logprob."""
    actual = reply(worker, messages, logprobs=0, ignore_eos=True)
    expected = list(start(worker, ids, 8, logprobs=0))
    assert actual[-1].usage.prompt_tokens == len(ids)
    assert ids_of(actual) == ids_of(expected)
    assert actual[0].score.logprob == pytest.approx(expected[0].score.logprob, abs=1e-5)


def test_ids_around_turns_with_a_role_of_its_own(worker_with_style, encode):
    worker = worker_with_style("speaker_ids")
    assert worker.info.chat_template == "the model's chat()"
    rest = [ASSISTANT, *encode("It is."), EOS, USER, *encode("How deep?"), ASSISTANT]
    assert_prompt_is(worker, MESSAGES, [USER, *encode("Is it deep?"), *rest])
    # This `chat()` would silently skip a system turn, so that is joined to the first question.
    assert_prompt_is(worker, SYSTEM + MESSAGES, [USER, *encode("Be brief.\n\nIs it deep?"), *rest])


def test_text_from_pairs_with_a_system_argument(worker_with_style, encode):
    worker = worker_with_style("numbered_text")
    rounds = "\n0. Is it deep?<eoh>It is.<eoa>1. How deep?<eoh>"
    assert_prompt_is(worker, MESSAGES, [BOS, *encode(f"Be kind.{rounds}")])
    assert_prompt_is(worker, SYSTEM + MESSAGES, [BOS, *encode(f"Be brief.{rounds}")])


def test_text_from_a_list_of_messages(worker_with_style, encode):
    text = "system: Be brief.\nuser: Is it deep?\nassistant: It is.\nuser: How deep?\nassistant:"
    assert_prompt_is(worker_with_style("message_list"), SYSTEM + MESSAGES, [BOS, *encode(text)])


@pytest.mark.parametrize(
    ("style", "end"), [("speaker_ids", USER), ("numbered_text", END_OF_ANSWER)]
)
def test_a_reply_ends_where_chat_would_end_it(worker_with_style, style, end):
    events = reply(worker_with_style(style), MESSAGES, logit_bias={end: 100})
    assert ids_of(events) == [end]
    assert events[0].text == ""


def test_a_control_token_typed_in_a_message_stays_text(worker_with_style, encode):
    [*_, last] = reply(worker_with_style("speaker_ids"), [{"role": "user", "content": "<eoh>"}])
    assert last.usage.prompt_tokens == len([USER, *encode("<"), *"eoh>", ASSISTANT])


def test_turns_that_chat_would_drop_are_refused(load, checkpoint_with_style):
    worker = load(checkpoint_with_style("speaker_ids"), max_model_len=4096)
    with pytest.raises(RequestError, match="leaves some of them out"):
        reply(worker, MESSAGES[:2] * 150 + MESSAGES[2:])


def test_a_format_that_cannot_be_followed_exactly_is_not_guessed(
    load, checkpoint_with_style, caplog
):
    worker = load(checkpoint_with_style("trimmed_ids"))
    assert "changes the ids of a text" in caplog.text
    with pytest.raises(RequestError, match="no chat template"):
        reply(worker, MESSAGES)
