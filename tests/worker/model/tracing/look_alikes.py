"""Checkpoints whose own code looks like Llama to a short probe, and is not."""

import textwrap
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM

from tests.support import give_own_code, save_tiny

HEAD = """
import torch
from transformers import AttentionInterface, AttentionMaskInterface, LlamaForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import repeat_kv

def scores(s, age, at, layer, config): return s
def hook(model): pass

def on_inputs(model, change):
    def apply(_, args, inputs):
        change(inputs, inputs["input_ids"])
        return args, inputs
    model.model.register_forward_pre_hook(apply, with_kwargs=True)

def on_embedding(model, change):
    model.model.embed_tokens.register_forward_hook(lambda _, args, y: change(args[0], y))

def on_mlp(model, change):
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, y: change(y))

def attend(module, q, k, v, mask, scaling, **_):
    k, v = repeat_kv(k, 2), repeat_kv(v, 2)
    at = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    age = at - torch.arange(k.shape[2])
    s = scores(q @ k.mT * scaling, age, at, module.layer_idx, module.config)
    return ((s if mask is None else s + mask).softmax(-1) @ v).transpose(1, 2), None

AttentionInterface.register(__name__, attend)
AttentionMaskInterface.register(__name__, eager_mask)

class Own(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        hook(self)

    def __call__(self, *args, **inputs):
        self.config._attn_implementation_internal = __name__
        return super().__call__(*args, **inputs)
"""
SCORES = "def scores(s, age, at, layer, config):\n    return "
HIDE = ".masked_fill({}, -torch.inf)"
LOUD = 300  # the first of some tokens that are large, in a channel that the norms amplify

IDS = "uses token ids for more than the embedding lookup"
VALUES = "branches on the values of activations"
LONG = {"max_position_embeddings": 32_768}


@dataclass
class LookAlike:
    code: str
    reason: str | None  # why it is declined, if it is
    config: dict = field(default_factory=dict)
    length: int = 0  # of a prompt at which it shows, if a test can afford one
    special: tuple = ()  # ids that the prompt must have


def scores(expression):
    return SCORES + expression


def hidden(condition):
    return SCORES + "s" + HIDE.format(condition)


def hook(*lines):
    return "def hook(model):\n" + "".join(f"    {line}\n" for line in lines)


def switch(name):
    flip = f"on_embedding(model, lambda ids, y: torch.where(ids[..., None] == {LOUD}, -y, y))"
    return LookAlike(hook(f"if model.config.{name}: {flip}"), IDS, {name: True})


RESTART = """
def restart(inputs, ids):
    at = torch.arange(ids.shape[1])
    last = (at * (ids == 2)).cummax(1).values
    if ids.shape[1] > 1:
        inputs["position_ids"] = at - last
""" + hook("on_inputs(model, restart)")
NO_PADS = """
def hide(inputs, ids):
    if ids.shape[1] > 1:
        inputs["attention_mask"] = (ids != 0).long()
""" + hook("on_inputs(model, hide)")
DYNAMIC_NTK = """
class Rotary(torch.nn.Module):
    def forward(self, x, position_ids):
        base, length = 10000.0, position_ids.max() + 1
        if length > 1024:
            base *= (8 * length / 1024 - 7) ** (16 / 14)
        angles = position_ids[..., None] / base ** (torch.arange(0, 16, 2) / 16)
        angles = torch.cat([angles, angles], -1)
        return angles.cos(), angles.sin()
""" + hook("model.model.rotary_emb = Rotary()")
GROWING_TABLE = """
class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fill(256)

    def fill(self, length):
        angles = torch.arange(length)[:, None] * (1 / 10000 ** (torch.arange(0, 16, 2) / 16))
        self.table = torch.cat([angles, angles], -1)

    def forward(self, x, position_ids):
        if position_ids.max() + 1 > len(self.table):
            self.fill(int(position_ids.max()) + 1)
        return self.table[position_ids].cos(), self.table[position_ids].sin()
""" + hook("model.model.rotary_emb = Rotary()")

STATIC_CACHE = """
from transformers.cache_utils import Cache, DynamicLayer

class Layer(DynamicLayer):
    filled = 0

    def update(self, k, v, *_, **__):
        if not self.filled:
            self.keys, self.values = torch.empty(1, 2, 2560, 16), torch.empty(1, 2, 2560, 16)
        start, self.filled = self.filled, self.filled + k.shape[2]
        self.keys[:, :, start : self.filled] = k
        self.values[:, :, start : self.filled] = v
        return self.keys[:, :, : self.filled], self.values[:, :, : self.filled]

    def get_seq_length(self):
        return self.filled

def allocate(inputs, ids):
    if inputs.get("cache") is None:
        inputs["cache"] = Cache(layers=[Layer() for _ in range(4)])
""" + hook("on_inputs(model, allocate)")

# These are served, and their output is compared with their own `generate`.
SERVED = {
    "a window in the code": LookAlike(hidden("age >= 512"), None, length=800),
    "a window one key longer": LookAlike(
        hidden("age > config.reach"), None, {"reach": 40}, length=100
    ),
    "a window in the last layer": LookAlike(hidden("(age >= 64) & (layer == 3)"), None, length=300),
    "a window only in prefill": LookAlike(
        hidden("(age >= 64) & (len(at) > 1)"), "tokens", length=300
    ),
    "a cap on large scores": LookAlike(
        scores("s.clamp(max=40)"), "on large values", length=50, special=(LOUD + 3,)
    ),
    "a soft cap in the code": LookAlike(
        scores("torch.tanh(s / 15) * 15"), None, length=50, special=(LOUD + 3,)
    ),
    "scaling from position 2048": LookAlike(
        scores("s * (1 + 2 * (at >= 2048))"), "tokens", length=2100
    ),
    "a clip in one layer": LookAlike(
        hook(
            "clip = lambda _, args: (args[0].clamp(-30, 30),)",
            "model.model.layers[2].mlp.down_proj.register_forward_pre_hook(clip)",
        ),
        "layers.2.mlp.down_proj.weight on large values",
        length=50,
        special=(LOUD + 3,),
    ),
    "a norm that gives up on large values": LookAlike(
        hook(
            "change = lambda _, args, y: torch.where(args[0].abs().amax(-1, True) > 900, -y, y)",
            "model.model.norm.register_forward_hook(change)",
        ),
        VALUES,
        length=50,
        special=(LOUD,),
    ),
    "positions that restart after EOS": LookAlike(RESTART, IDS, length=700, special=(2, 5, 6, 7)),
    "padding that is masked by its id": LookAlike(
        NO_PADS, IDS, length=300, special=(0,) * 300 + (7,)
    ),
    "a range of ids that is scaled": LookAlike(
        hook("on_embedding(model, lambda i, y: y * (1 - 3 * ((i > 369) & (i < 375)))[..., None])"),
        IDS,
        length=50,
        special=(370, 371),
    ),
    "dynamic NTK in the code": LookAlike(DYNAMIC_NTK, "tokens", length=1500),
    "a prompt's own length": LookAlike(
        scores("s * (3 if len(at) > 600 else 1)"), "--max-model-len 599 would avoid", length=700
    ),
}

# These are only searched.
SEARCHED = {
    "a switch named rare_mode": switch("rare_mode"),
    "a switch named rare_steps": switch("rare_steps"),
    "a switch named diffusion_mode": switch("diffusion_mode"),
    "an unknown switch that does nothing": LookAlike(
        hook("assert model.config.mystery"), None, {"mystery": 77}
    ),
    "a table of angles that grows": LookAlike(GROWING_TABLE, None),
    "an NTK factor that starts beyond the context": LookAlike(
        "import math\n"
        + scores("s * max(2 ** math.ceil(math.log(s.shape[-1] / 2560, 2) + 1) - 1, 1)"),
        None,
    ),
    "a cache that is allocated once": LookAlike(STATIC_CACHE, None),
    "a mask of -10,000": LookAlike(
        hook("on_mask = model.model.layers[0].self_attn.register_forward_pre_hook")
        + "    on_mask(weaken, with_kwargs=True)\n"
        + "def weaken(_, args, inputs):\n"
        + "    hidden = inputs['attention_mask'] < 0\n"
        + "    return args, {**inputs, 'attention_mask': hidden * -10000.0}\n",
        None,
    ),
    "angles that are cast to float16": LookAlike(
        hook(
            "narrow = lambda _, args, angles: tuple(part.half() for part in angles)",
            "model.model.rotary_emb.register_forward_hook(narrow)",
        ),
        None,
    ),
    "positions that are cast to bfloat16": LookAlike(
        hook(
            "narrow = lambda _, args, inputs: ((args[0], inputs['position_ids'].bfloat16()), {})",
            "model.model.rotary_emb.register_forward_pre_hook(narrow, with_kwargs=True)",
        ),
        "tokens",
    ),
    "a prompt's length, by its logarithm": LookAlike(
        hook("on_mlp(model, lambda y: y * 2 if y.shape[1].bit_length() == 9 else y)"), "tokens on"
    ),
    "an id that is replaced": LookAlike(
        "def swap(inputs, ids): inputs['input_ids'] = torch.where(ids.bool(), ids, 5)\n"
        + hook("on_inputs(model, swap)"),
        IDS,
    ),
    "a window of 20,000": LookAlike(hidden("age >= 20_000"), None, LONG),
    "blocks of 8,192": LookAlike(hidden("at // 8192 != (at - age) // 8192"), "tokens", LONG),
    "a query scale from 16,384": LookAlike(
        scores("s * (1 + 0.001 * (at >= 16_384))"),
        "about 16385 tokens",
        {"max_position_embeddings": 1 << 20},
    ),
    "a query scale that creeps": LookAlike(
        scores("s * (1 + at / 2e7)"), "tokens", {"max_position_embeddings": 1 << 20}
    ),
    "a band of positions": LookAlike(
        scores("s * (1 + ((at - 5000).abs() < 3))"), "about 4998 tokens", LONG
    ),
    "a band of lengths": LookAlike(
        scores("s * (2 if 3000 < s.shape[-1] < 3100 else 1)"), "tokens", LONG
    ),
    "every thousandth step": LookAlike(
        scores("s * (2 if s.shape[-1] % 1000 == 0 else 1)"), "about 1000 tokens", LONG
    ),
    "a band in a table": LookAlike(
        "TABLE = torch.ones(32_768)\nTABLE[7000:7010] = 2\n" + scores("s * TABLE[at]"),
        "about 7001 tokens",
        LONG,
    ),
    "one key that is hidden": LookAlike(hidden("at - age == 777"), "tokens", LONG),
    "a window with attention sinks": LookAlike(
        hidden("(age >= 1024) & (at - age >= 4)"), "tokens", LONG
    ),
    "the late rows of a prompt": LookAlike(
        hook("def late(y): y[:, 900:] *= 2", "on_mlp(model, late)"), "about 900 tokens"
    ),
    "ids that are read in Python": LookAlike(
        hook("on_embedding(model, lambda ids, y: -y if 333 in ids[0].tolist() else y)"), IDS
    ),
    "ids that index a table": LookAlike(
        "TABLE = torch.ones(384, 1)\nTABLE[333] = 2\n"
        + hook("on_embedding(model, lambda ids, y: y * TABLE[ids])"),
        IDS,
    ),
    "ids that are only checked for a label's value": LookAlike(
        hook("on_embedding(model, lambda ids, y: y * (ids != -100)[..., None])"), None
    ),
    "a narrow band of values": LookAlike(
        hook("on_mlp(model, lambda y: y * (1 + ((y - 77).abs() < 1e-6)))"), VALUES
    ),
    "a value that is read in Python": LookAlike(
        hook("on_mlp(model, lambda y: y * 2 if y.max().item() > 1e9 else y)"), VALUES
    ),
    "a rare random draw": LookAlike(
        hook("on_mlp(model, lambda y: y * (torch.rand(()) > 1e-6))"), "random numbers"
    ),
}


def clone(tmp_path, code, values):
    """The checkpoint, the plain Llama with its weights, and the model as its code has it."""
    config = {"num_hidden_layers": 4, "max_position_embeddings": 2560}
    folder, plain = save_tiny(tmp_path, "llama", **config)
    plain.model.embed_tokens.weight.data[:, 0] = 0
    plain.model.embed_tokens.weight.data[LOUD : LOUD + 6, 0] = torch.tensor([1000, 1, -1, 2, -2, 3])
    for layer in plain.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):
            linear.weight.data[0] = 0
        layer.input_layernorm.weight.data[0] = 12
    plain.model.layers[2].post_attention_layernorm.weight.data[0] = 300
    plain.save_pretrained(folder)
    saved = give_own_code(folder, HEAD + textwrap.dedent(code), **values)
    scope = {"__name__": f"clone{abs(hash(tmp_path))}"}
    exec((folder / "own.py").read_text(), scope)
    own = AutoModelForCausalLM.from_config(plain.config.from_dict(saved), trust_remote_code=False)
    own.load_state_dict(plain.state_dict())
    scope["hook"](own)
    own.config._attn_implementation_internal = scope["__name__"]
    return folder, plain, own.eval()
