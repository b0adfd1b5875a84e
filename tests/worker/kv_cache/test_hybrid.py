"""A model with recurrent layers reuses prefixes by snapshots, and never from a wrong state."""

import random

import pytest

from bench.published_shapes import save_random, shrunk_config
from tests.support import Tap, ids_of, start
from worker import GenerateRequest, GenerationError, ModelWorker

pytestmark = pytest.mark.slow

MAX_RECOMPUTED = 32
# As Qwen's does, this template opens a reply with <think>, and drops that from earlier replies.
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{{ message.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_random(shrunk_config("Qwen/Qwen3.5-0.8B"), folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def worker(folder):
    with ModelWorker(folder, "int8", "cpu", max_model_len=4096) as worker:
        assert "gated delta rule" in worker.info.runner_reason
        yield worker


def random_text(length, seed):
    """Each character is one token of the model's byte tokenizer."""
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def chat(worker, *turns, **fields):
    """Return the events of a reply, and the ids of its prompt."""
    messages = [{"role": role, "content": content} for role, content in turns]
    body = {"messages": messages, "max_new_tokens": 20, "temperature": 0, "ignore_eos": True}
    request = GenerateRequest.parse({**body, "logprobs": 3, **fields})
    tap = Tap(worker)
    sequences = []
    tap.before = lambda chunks: sequences.append(chunks[0].sequence)
    events = list(worker.generate(request))
    worker.engine.runner = tap.runner
    return events, sequences[0].tokens[: sequences[0].prompt_length]


def assert_reuses_all_that_is_shared(worker, earlier_prompt, *turns):
    events, prompt = chat(worker, *turns)
    pairs = zip(prompt, earlier_prompt, strict=False)
    num_shared = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
    assert num_shared > 2000
    assert num_shared - events[-1].usage.cached_tokens <= MAX_RECOMPUTED
    cold, _ = chat(worker, *turns, cache_salt="cold")
    assert cold[-1].usage.cached_tokens == 0
    assert [event.score for event in events] == [event.score for event in cold]


def test_a_follow_up_computes_only_its_new_tokens(worker):
    prompt = random.Random(0).choices(range(3, 256), k=2000)
    history = prompt + ids_of(start(worker, prompt, 40))
    events = list(start(worker, [*history, 7, 8], 8))
    assert events[-1].usage.cached_tokens == len(history) - 1  # The last token was never computed.
    assert ids_of(events) == ids_of(start(worker, [*history, 7, 8], 8, cache_salt="cold"))


@pytest.mark.parametrize("length", [2000, 2005, 2011])
def test_a_template_may_drop_the_last_turns_reasoning(worker, length):
    question = ("user", random_text(length, seed=length))
    _, prompt = chat(worker, question)
    reply = ("assistant", "<think>Let me see.</think>It is deep.")
    assert_reuses_all_that_is_shared(worker, prompt, question, reply, ("user", "Why?"))


def test_a_second_conversation_may_share_only_the_system_prompt(worker):
    system = ("system", random_text(2010, seed=1))
    _, prompt = chat(worker, system, ("user", "x" + random_text(300, seed=2)))
    assert_reuses_all_that_is_shared(worker, prompt, system, ("user", "How deep is it?"))


def test_the_choices_of_one_request_compute_their_prompt_once(worker):
    tap = Tap(worker)
    sizes = []
    tap.computed = lambda chunks: sizes.extend(chunk.size for chunk in chunks)
    prompt = random.Random(3).choices(range(3, 256), k=500)
    tap.hold()
    streams = [start(worker, prompt, 1) for _ in range(4)]
    tap.release()
    assert len({tuple(ids_of(stream)) for stream in streams}) == 1
    worker.engine.runner = tap.runner
    assert sum(sizes) <= len(prompt) + 3 * MAX_RECOMPUTED


def test_a_step_that_fails_after_changing_states_harms_no_other_request(load, folder):
    worker = load(folder, speculation=False)
    prompts = [[5, 6, 7] * 20, [9, 8] * 30]
    expected = ids_of(start(worker, prompts[0], 12, cache_salt="alone"))
    backend = worker.engine.runner.backend
    hidden_states = backend.hidden_states

    def fail_afterwards(batch):
        hidden = hidden_states(batch)
        if any(chunk.sequence.tokens[0] == 9 and chunk.start == 64 for chunk in batch.chunks):
            raise RuntimeError("planted")
        return hidden

    backend.hidden_states = fail_afterwards
    tap = Tap(worker)
    tap.hold()
    healthy, failing = (start(worker, prompt, 12) for prompt in prompts)
    tap.release()
    assert ids_of(healthy) == expected
    with pytest.raises(GenerationError, match="planted"):
        list(failing)


def test_states_and_snapshots_count_in_the_memory_budget(load, folder):
    roomy = load(folder, max_model_len=64)
    state_bytes = roomy.engine.runner.traits.cache_layout.state_bytes
    assert roomy.info.cache_bytes >= (32 + 16) * state_bytes

    limit = roomy.info.weight_bytes + 20 * state_bytes
    tight = load(folder, max_model_len=64, max_memory=limit)
    assert tight.info.max_batch_size < tight.engine.runner.traits.num_state_slots < 20
    assert tight.info.weight_bytes + tight.info.cache_bytes <= limit
