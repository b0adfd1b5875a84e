"""These helpers make small multimodal checkpoints from published configs."""

import json

from transformers import AutoTokenizer

from bench import published_shapes

END_OF_TURN = "<|end|>"

_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def save_multimodal(name, folder):
    """Save a published model with random weights, and a processor that makes few tokens."""
    config = published_shapes.shrunk_config(name, short_contexts=True)
    describe = _FAMILIES[config["model_type"].removesuffix("_moe")]
    tokens_by_field, image_text, image_settings, processor_settings = describe(config)
    published_shapes.save_random(config, folder)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*tokens_by_field.values(), END_OF_TURN], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", image_text)
    tokenizer.save_pretrained(folder)
    config |= {field: tokenizer.vocab[token] for field, token in tokens_by_field.items()}
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "float32"}))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["pad_token"] = END_OF_TURN
    if name.startswith("google/"):
        names = {field.rpartition("_")[0]: token for field, token in tokens_by_field.items()}
        settings["extra_special_tokens"] = names
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    (folder / "processor_config.json").write_text(json.dumps(processor_settings))
    return folder


def _qwen(config):
    tower = config["vision_config"]
    tower["out_hidden_size"] = config.get("text_config", config)["hidden_size"]
    tower["depth"] = 2
    for key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
        if tower.get(key):
            tower[key] = [0, 1] if key.startswith("deepstack") else [1]
    image_settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": tower["patch_size"],
        "size": {"shortest_edge": 3136, "longest_edge": 65536},
    }
    return _QWEN_TOKENS, _QWEN_IMAGE, image_settings, {}


def _gemma_3(config):
    config["vision_config"]["image_size"] = 168
    config["mm_tokens_per_image"] = 36  # This is more than the shrunk sliding window.
    tokens = {
        "image_token_index": "<image_soft_token>",
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
    }
    size = {"height": 168, "width": 168}
    image_settings = {"image_processor_type": "Gemma3ImageProcessor", "size": size}
    return tokens, "<start_of_image>", image_settings, {"image_seq_length": 36}


def _gemma_4(config):
    tokens = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    tokens |= {"audio_token_id": "<|audio|>", "boa_token_id": "<|audio>"}
    tokens |= {"eoa_token_id": "<audio|>"}
    image_settings = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
    return tokens, "<|image|>", image_settings, {}


def _mistral(config):
    config["vision_config"]["head_dim"] = 32
    tokens = {"image_token_index": "[IMG]", "break_id": "[IMG_BREAK]", "end_id": "[IMG_END]"}
    image_settings = {
        "image_processor_type": "PixtralImageProcessor",
        "patch_size": 14,
        "size": {"longest_edge": 1540},
    }
    return tokens, "[IMG]", image_settings, {"patch_size": 14, "spatial_merge_size": 2}


_FAMILIES = {
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], _qwen),
    "gemma3": _gemma_3,
    "gemma4": _gemma_4,
    "mistral3": _mistral,
}
