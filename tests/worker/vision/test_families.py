"""Each family of multimodal models gives transformers' own tokens for a prompt with images."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from bench.pictures import SMOL_VLM, data_url, disc, picture, user_message
from server.protocols.openai.requests import ChatRequest
from tests.multimodal_models import save_multimodal
from tests.support import Tap, ids_of, input_processor_of
from worker.api import RequestLimits
from worker.loading.checkpoint import Checkpoint
from worker.vision.processor import load_processor

FAMILIES = [
    "Qwen/Qwen2.5-VL-7B-Instruct",
    "Qwen/Qwen3-VL-2B-Instruct",
    "Qwen/Qwen3.5-0.8B",
    "google/gemma-3-27b-it",
    "google/gemma-4-31B-it",
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506",
    pytest.param("google/gemma-4-E2B-it", marks=pytest.mark.extended),
    pytest.param("google/gemma-4-26B-A4B-it", marks=pytest.mark.extended),
    pytest.param("Qwen/Qwen3-VL-30B-A3B-Instruct", marks=pytest.mark.extended),
    pytest.param("mistralai/Ministral-3-3B-Instruct-2512", marks=pytest.mark.extended),
]
NUM_TOKENS = 8
# A random model could generate a placeholder, which transformers would take for a new image.
SPECIAL_IDS = list(range(256, 266))


def prepare(worker, *parts):
    body = {"messages": [user_message(*parts)], "max_tokens": NUM_TOKENS, "temperature": 0}
    body["logit_bias"] = {str(token_id): -100 for token_id in SPECIAL_IDS}
    request = ChatRequest.parse({**body, "ignore_eos": True, "logprobs": True})
    return worker.client.prepare(request.to_generation_request(), RequestLimits())


def ask(worker, *parts):
    prepared = prepare(worker, *parts)
    return worker.client.submit(prepared)[0]


def expected_reply(model, processor, template_owner, parts):
    """Return the ids and log-probabilities that transformers gives for the whole prompt."""
    images = [part for part in parts if not isinstance(part, str)]
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        for part in parts
    ]
    text = template_owner.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    inputs = processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False)
    inputs.pop("num_soft_tokens_per_image", None)
    output = model.generate(
        **inputs,
        max_new_tokens=NUM_TOKENS,
        do_sample=False,
        eos_token_id=-1,
        pad_token_id=0,
        suppress_tokens=SPECIAL_IDS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, -NUM_TOKENS:]
    logprobs = torch.cat(output.logits).log_softmax(-1)[range(NUM_TOKENS), ids]
    return ids.tolist(), logprobs.tolist()


def assert_same_reply(stream, expected):
    events = list(stream)
    assert ids_of(events) == expected[0]
    assert [event.score.logprob for event in events] == pytest.approx(expected[1], abs=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep(every=2)
def test_a_family_gives_transformers_tokens_with_one_image_and_with_two(name, tmp_path, load):
    folder = save_multimodal(name, tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model_type = AutoConfig.from_pretrained(folder).model_type
    processor = load_processor(Checkpoint(name, folder), model_type, tokenizer)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    first, second = picture(1), picture(2, (90, 200))
    prompts = [
        (first, "What is this?"),
        (first, "And which of the two is larger?", second, "Say it."),
        (picture(3), "What is this?"),  # It has the first prompt's ids, and must reuse nothing.
    ]
    expected = [expected_reply(model, processor, tokenizer, parts) for parts in prompts]
    assert expected[0][1] != pytest.approx(expected[2][1], abs=1e-3)

    # Steps this small cut through the images, wherever the model's attention allows that.
    worker = load(folder, max_step_tokens=80, max_model_len=512)
    assert worker.info.takes_images, worker.info.images_reason
    requests = [prepare(worker, *parts) for parts in prompts]
    tap = Tap(worker)
    tap.hold()
    streams = [worker.client.submit(request)[0] for request in requests]
    tap.reset()
    for stream, reply in zip(streams, expected, strict=True):
        assert_same_reply(stream, reply)
    assert tap.widest > 1
    for parts, reply in zip(prompts, expected, strict=True):  # These find their cached prefixes.
        assert_same_reply(ask(worker, *parts), reply)


def smolvlm_with_one_tile(folder):
    """Return the real checkpoint, with a processor that does not split an image into tiles."""
    hf_hub_download(SMOL_VLM, "model.safetensors")  # Finding a checkpoint fetches no weights.
    for file in Checkpoint.find(SMOL_VLM).folder.iterdir():
        (folder / file.name).symlink_to(file)
    file = folder / "preprocessor_config.json"
    settings = json.loads(file.read_text())
    file.unlink()
    file.write_text(json.dumps({**settings, "do_image_splitting": False}))
    return folder


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("has_tiles", [False, True])
def test_smolvlm_gives_transformers_tokens(has_tiles, tmp_path, load):
    name = SMOL_VLM if has_tiles else smolvlm_with_one_tile(tmp_path)
    processor = AutoProcessor.from_pretrained(name, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    worker = load(name)
    images = [disc("red"), disc("blue", (100, 800))]
    for count in (1, 2) if has_tiles else (2,):
        parts = (*images[:count], "What do you see?")
        expected = expected_reply(model, processor, processor, parts)
        assert_same_reply(ask(worker, *parts), expected)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantized_smolvlm_sees_colours(dtype, load):
    worker = load(SMOL_VLM, dtype)
    for colour in ("red", "blue"):
        events = ask(worker, disc(colour), "What colour is the circle?")
        assert colour in "".join(event.text for event in events).lower()


@pytest.mark.parametrize("name", ["google/gemma-3-27b-it", "Qwen/Qwen3-VL-2B-Instruct"])
@pytest.mark.sweep(every=2)
def test_a_tower_in_int8_stays_close_to_float32(name, tmp_path, load):
    folder = save_multimodal(name, tmp_path)
    embeds = []
    for dtype in ("float32", "int8"):
        encoder = input_processor_of(load(folder, dtype, max_model_len=512)).image_encoder
        image = encoder.encode(
            data_url(picture(1)), b"", RequestLimits(), room=512, runs_tower=True
        )
        embeds.append(torch.from_numpy(image.features.embeds))
    assert (embeds[1] - embeds[0]).norm() < 0.05 * embeds[0].norm()
