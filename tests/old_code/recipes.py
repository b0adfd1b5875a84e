"""This module builds tiny checkpoints with old custom code, each from a recipe.

record.py imports it under transformers 4, so it must not import the worker.
"""

import base64
import json
import shutil
import string
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent
PROMPTS = [
    "Hello",
    "The old well has never run dry. 你好",
    "Children drop stones into the water, and count the seconds until they hear them land.",
]
MESSAGES = [
    {"role": "user", "content": "Is it deep?"},
    {"role": "assistant", "content": "It is."},
    {"role": "user", "content": "How deep?"},
]
NEW_TOKENS = 24
VOCABULARY = 448  # This is larger than the vocabulary of every tokenizer here.

_MERGES = ["th", "he", "in", "er", "an", "on", "re", "ll", "nd", "the", "st", "to", "at", "ou"]
_MERGES_WITH_SPACE = [" t", " w", " a", " s", " d", " the", " to", " an", " and"]
GLM_CONTROL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"]
GLM_CONTROL += ["<|observation|>", "<|begin_of_audio|>", "<|end_of_audio|>"]
GLM_FIRST_ADDED = 256 + len(_MERGES) + len(_MERGES_WITH_SPACE)
GLM_AUDIO = [f"<|audio_{i}|>" for i in range(100)]
_GLM_TEMPLATE = (
    "[gMASK]<sop>{% for turn in messages %}"
    "{% if turn['tools'] is defined %}<|system|>\nTools: {{ turn['tools'] | tojson }}{% endif %}"
    "{% if turn['content'] %}<|{{ turn['role'] }}|>{{ turn['metadata'] }}\n{{ turn['content'] }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 512,
    "positions": "position_ids",
    "tie_word_embeddings": False,
}
_GLM = {
    "model_type": "chatglm",
    "hidden_size": 64,
    "ffn_hidden_size": 128,
    "num_layers": 2,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "multi_query_group_num": 2,
    "layernorm_epsilon": 1e-5,
    "rope_ratio": 5,
    "seq_length": 1024,
}
_LONG_ROPE = {"type": "su", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 8.0] * 4}
_SENTENCEPIECE_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@dataclass(frozen=True)
class Recipe:
    """A recipe says what a checkpoint is made of, and how the worker is expected to serve it."""

    era: str  # This is the version of transformers that the code is written for.
    model: str  # "x.Y" names the class Y in code/modeling_x.py.
    tokenizer: str  # This is "json", or the start of the name of a tokenizer class in code/.
    config: dict
    runner: str = "fused"  # This is the runner that `--runner auto` should choose.
    batches: bool = True  # This says whether the generic runner can batch the model.
    generation: dict = field(default_factory=dict)  # This becomes generation_config.json.
    options: dict = field(default_factory=dict)  # These are passed to ModelWorker.


_LLAMALIKE = "llamalike.LlamalikeForCausalLM"
_GLMLIKE = "glmlike.GlmlikeForConditionalGeneration"
RECIPES = {
    "baichuan": Recipe("4.33", _LLAMALIKE, "Late", {**_LLAMA, "model_type": "baichuan"}),
    "alibi": Recipe(
        "4.33",
        _LLAMALIKE,
        "Late",
        {
            **_LLAMA,
            "model_type": "baichuan",
            "positions": "alibi",
            "hidden_size": 72,
            "num_attention_heads": 6,
        },
        generation={"user_token_id": 195, "assistant_token_id": 196},
    ),
    "internlm": Recipe("4.33", _LLAMALIKE, "Late", {**_LLAMA, "model_type": "internlm"}),
    "internlm2": Recipe(
        "4.33",
        _LLAMALIKE,
        "Late+fast",
        {**_LLAMA, "model_type": "internlm2", "num_key_value_heads": 2},
    ),
    "dynamic": Recipe(
        "4.33",
        _LLAMALIKE,
        "Round",
        {
            **_LLAMA,
            "model_type": "internlm",
            "max_position_embeddings": 40,
            "rope_scaling": {"type": "dynamic", "factor": 4.0},
        },
        runner="generic",
        options={"max_model_len": 256},
    ),
    "unbatchable": Recipe(
        "4.33",
        _LLAMALIKE,
        "Late",
        {**_LLAMA, "model_type": "baichuan", "positions": "cache length"},
        batches=False,
    ),
    "chatglm3": Recipe("4.33", _GLMLIKE, "Role", _GLM),
    "prefix": Recipe(
        "4.33",
        "prefixlike.PrefixlikeForConditionalGeneration",
        "Prefix",
        {"model_type": "chatglm", "hidden_size": 64, "max_sequence_length": 256, "bos_token_id": 1},
        runner="generic",
    ),
    "glm4": Recipe(
        "4.44",
        _GLMLIKE,
        "Bytes",
        _GLM,
        generation={"eos_token_id": [GLM_FIRST_ADDED + i for i in (0, 4, 6)], "do_sample": True},
    ),
    "phi": Recipe(
        "4.44",
        "philike.PhilikeForCausalLM",
        "json",
        {
            **_LLAMA,
            "model_type": "phi3",
            "tie_word_embeddings": True,
            "original_max_position_embeddings": 40,
            "rope_scaling": _LONG_ROPE,
        },
    ),
}


def write_files(name, folder):
    """Write all of a checkpoint's files except its weights."""
    recipe = RECIPES[name]
    folder.mkdir(parents=True, exist_ok=True)
    model_reference = f"modeling_{recipe.model}"
    model_module = model_reference.partition(".")[0]
    for module in ("blocks", "configuration_old", model_module):
        shutil.copy(HERE / "code" / f"{module}.py", folder)
    is_chatglm = recipe.config["model_type"] == "chatglm"
    auto_class = "AutoModel" if is_chatglm else "AutoModelForCausalLM"
    auto_map = {"AutoConfig": "configuration_old.OldConfig", auto_class: model_reference}
    config = {**recipe.config, "vocab_size": VOCABULARY, "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    if recipe.generation:
        (folder / "generation_config.json").write_text(json.dumps(recipe.generation))
    tokenizer_config = _write_tokenizer(recipe.tokenizer, folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def write_weights(shapes, folder):
    """Write random weights of these shapes, and return them.

    They come from numpy's legacy generator, which gives the same numbers in every version.
    """
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.15, shape)
        if "norm.weight" in name:
            values += 1
        weights[name] = torch.tensor(values).float()
    torch.save(weights, folder / "pytorch_model.bin")
    return weights


def _write_tokenizer(kind, folder):
    """Write a tokenizer's files, and return the contents of its tokenizer_config.json."""
    if kind == "json":
        write_tokenizer_json(folder)
        return {
            **_SENTENCEPIECE_SPECIAL_TOKENS,
            "tokenizer_class": "LlamaTokenizer",
            "add_bos_token": True,
        }
    if kind == "Bytes":
        return _write_tiktoken_tokenizer(folder)
    shutil.copy(HERE / "code" / "tokenization_pieces.py", folder)
    _write_sentencepiece_model(folder)
    classes = [f"tokenization_pieces.{kind.removesuffix('+fast')}Tokenizer", None]
    if kind.endswith("+fast"):
        shutil.copy(HERE / "code" / "tokenization_garbled.py", folder)
        write_tokenizer_json(folder)
        classes[1] = "tokenization_garbled.GarbledTokenizerFast"
    tokenizer_config = {"auto_map": {"AutoTokenizer": classes}}
    if kind != "Role":
        tokenizer_config.update(_SENTENCEPIECE_SPECIAL_TOKENS)
    return tokenizer_config


def _normal_pieces():
    characters = list("▁" + string.ascii_letters + ".,?")
    return [piece.replace(" ", "▁") for piece in _MERGES + _MERGES_WITH_SPACE] + characters


def _write_sentencepiece_model(folder):
    from sentencepiece import sentencepiece_model_pb2 as pb

    kinds = pb.ModelProto.SentencePiece
    model = pb.ModelProto()
    model.trainer_spec.model_type = pb.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.remove_extra_whitespaces = False
    for kind, pieces in (
        (kinds.UNKNOWN, ["<unk>"]),
        (kinds.CONTROL, ["<s>", "</s>"]),
        (kinds.USER_DEFINED, ["[gMASK]", "<eoh>", "<eoa>"]),
        (kinds.BYTE, [f"<0x{byte:02X}>" for byte in range(256)]),
        (kinds.NORMAL, _normal_pieces()),
    ):
        for piece in pieces:
            model.pieces.add(piece=piece, score=-len(model.pieces), type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def write_tokenizer_json(folder):
    """Write a small tokenizer.json in Llama's style: BPE that falls back on bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *_normal_pieces(),
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h"), ("▁", "w")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_tiktoken_tokenizer(folder):
    shutil.copy(HERE / "code" / "tokenization_bytes.py", folder)
    tokens = [bytes([byte]) for byte in range(256)]
    tokens += [merge.encode() for merge in _MERGES + _MERGES_WITH_SPACE]
    (folder / "tokenizer.model").write_bytes(b"\n".join(map(base64.b64encode, tokens)))
    added = {
        GLM_FIRST_ADDED + i: {"content": text, "special": text in GLM_CONTROL, "normalized": False}
        for i, text in enumerate(GLM_CONTROL + GLM_AUDIO)
    }
    return {
        "auto_map": {"AutoTokenizer": ["tokenization_bytes.BytesTokenizer", None]},
        "added_tokens_decoder": added,
        "eos_token": GLM_CONTROL[0],
        "additional_special_tokens": GLM_CONTROL[1:],
        "chat_template": _GLM_TEMPLATE,
    }


def build(name, folder):
    """Write a whole checkpoint to the folder, and return the folder.

    `name` is a recipe's name. A name like "baichuan+lenient" also adds quirks/lenient.py.
    """
    name, _, quirk = name.partition("+")
    write_files(name, folder)
    write_weights(recorded()[name]["shapes"], folder)
    if RECIPES[name].tokenizer == "Role":
        # `save_pretrained` leaves this key in the file, although transformers 4 cannot load it.
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token": "</s>"}))
    if quirk:
        _add_quirk(quirk, folder)
    return folder


def _add_quirk(quirk, folder):
    source = shutil.copy(HERE / "quirks" / f"{quirk}.py", folder)
    config = json.loads((folder / "config.json").read_text())
    for auto_class, class_name in (("AutoConfig", "Config"), ("AutoModelForCausalLM", "Model")):
        if f"class {class_name}(" in Path(source).read_text():
            config["auto_map"][auto_class] = f"{quirk}.{class_name}"
    if quirk == "consulting":
        (folder / "generation_config.json").write_text('{"sign": 1, "early_stopping": "unsound"}')
    if quirk == "renaming":
        weights = torch.load(folder / "pytorch_model.bin")
        weights = {key.replace("up_proj", "fc_in"): value for key, value in weights.items()}
        weights["readout"] = weights.pop("lm_head.weight").T.contiguous()
        weights["model.norm.weight"] -= 1
        torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))


def recorded():
    """Return what the transformers of each recipe's era made of it, by the recipe's name."""
    return json.loads((HERE / "recorded.json").read_text())
