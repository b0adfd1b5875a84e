"""Code that depends on how its tokens arrive gets them as `generate` would give them."""

import numpy as np
import pytest

from tests.support import Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from tests.worker.model.tracing.look_alikes import hook, save_look_alike, scores

pytestmark = pytest.mark.slow

PROMPT = np.random.RandomState(0).randint(3, 290, 90).tolist()
PROMPTS = [PROMPT, PROMPT[:70], [333, *PROMPT[:30]]]
DECODE_COUNTER = """
def count(model, y):
    model.steps = model.steps + 1 if y.shape[1] == 1 else 0
    return -y if model.steps > 6 else y
""" + hook("model.steps = 0", "on_mlp(model, lambda y: count(model, y))")
MODE_SET_BY_A_TOKEN = """
def remember(model, ids, y):
    if ids.shape[1] > 1:
        model.mode = 333 in ids
    return -y if model.mode else y
""" + hook("on_embedding(model, lambda ids, y: remember(model, ids, y))")
CASES = {
    "a scale by the logarithm of the length": "import math\n"
    + scores("s * max(1, math.log(s.shape[-1], 40)) ** 4"),
    "a window only in decode": scores(
        "s.masked_fill(age >= 60, -torch.inf) if len(at) == 1 else s"
    ),
    "a count of decode steps": DECODE_COUNTER,
    "a mode that a token turns on": MODE_SET_BY_A_TOKEN,
}


@pytest.mark.parametrize("name", CASES)
def test_requests_that_overlap_get_the_ids_of_generate(load, tmp_path, name):
    folder, plain, custom = save_look_alike(tmp_path, CASES[name])
    expected = [reference_ids(custom, prompt, 12) for prompt in PROMPTS]
    assert expected != [reference_ids(plain, prompt, 12) for prompt in PROMPTS]
    worker = load(folder, runner="generic", max_step_tokens=32)
    tap = Tap(worker)
    tap.hold()
    streams = [start(worker, prompt, 12) for prompt in PROMPTS]
    tap.release()
    assert list(map(ids_of, streams)) == expected

    # This prompt continues an earlier sequence, so a prefix cache would be used for it.
    continued = PROMPT + expected[0][:5]
    assert ids_of(start(worker, continued, 7)) == reference_ids(custom, continued, 7)


OVERRIDES = """
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    def prepare_inputs_for_generation(self, ids, **kwargs):
        inputs = super().prepare_inputs_for_generation(ids, **kwargs)
        return {**inputs, "position_ids": inputs["position_ids"].clamp(max=50)}

    def _get_logits_processor(self, *args, **kwargs):
        return super()._get_logits_processor(*args, **kwargs)
"""


def test_its_own_positions_are_used_and_a_skipped_override_is_named(load, tmp_path, caplog):
    folder, plain = save_tiny(tmp_path, "llama")
    give_own_code(folder, OVERRIDES)
    namespace = {}
    exec(OVERRIDES, namespace)
    custom = namespace["Own"](plain.config).eval()
    custom.load_state_dict(plain.state_dict())
    expected = reference_ids(custom, PROMPT, 8)
    assert expected != reference_ids(plain, PROMPT, 8)
    assert ids_of(start(load(folder), PROMPT, 8)) == expected
    assert "overrides _get_logits_processor." in caplog.text
