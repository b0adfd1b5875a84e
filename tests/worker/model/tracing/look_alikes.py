"""A look-alike is a checkpoint whose custom code looks like Llama to a short probe, and is not.

Each one is `LLAMA_WITH_HOOKS` followed by a few lines that redefine `scores` or `hook`.
"""

import textwrap
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM

from tests.support import give_own_code, save_tiny

# `scores` may change the attention scores `s`. It also gets `at`, each query's position, and `age`,
# the distance from each query back to each key. `hook` may change the model once it is built.
LLAMA_WITH_HOOKS = """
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
# This is the first of six token ids whose embeddings are large in a channel that the norms amplify.
LARGE_TOKEN = 300

USES_TOKEN_IDS = "uses token ids for more than the embedding lookup"
BRANCHES_ON_VALUES = "branches on the values of activations"
LONG_CONTEXT = {"max_position_embeddings": 32_768}


@dataclass
class LookAlike:
    code: str
    reason: str | None  # This is part of the reason for declining it, or None if it is fused.
    config: dict = field(default_factory=dict)
    prompt_length: int = 0  # A prompt of this length shows the difference.
    suffix: tuple = ()  # The prompt must end with these token ids.


def scores(expression):
    """Return code that replaces the attention scores with an expression."""
    return "def scores(s, age, at, layer, config):\n    return " + expression


def masked(condition):
    """Return code that masks the keys for which a condition holds."""
    return scores(f"s.masked_fill({condition}, -torch.inf)")


def hook(*lines):
    """Return code that runs these lines on the model once it is built."""
    return "def hook(model):\n" + "".join(f"    {line}\n" for line in lines)


def switch(name):
    """Return a look-alike in which a config field makes one token's embedding change its sign."""
    change = f"lambda ids, y: torch.where(ids[..., None] == {LARGE_TOKEN}, -y, y)"
    code = hook(f"if model.config.{name}: on_embedding(model, {change})")
    return LookAlike(code, USES_TOKEN_IDS, {name: True})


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
    "a window in the code": LookAlike(masked("age >= 512"), None, prompt_length=800),
    "a window one key longer": LookAlike(
        masked("age > config.reach"), None, {"reach": 40}, prompt_length=100
    ),
    "a window in the last layer": LookAlike(
        masked("(age >= 64) & (layer == 3)"), None, prompt_length=300
    ),
    "a window only in prefill": LookAlike(
        masked("(age >= 64) & (len(at) > 1)"), "tokens", prompt_length=300
    ),
    "a cap on large scores": LookAlike(
        scores("s.clamp(max=40)"), "on large values", prompt_length=50, suffix=(LARGE_TOKEN + 3,)
    ),
    "a soft cap in the code": LookAlike(
        scores("torch.tanh(s / 15) * 15"), None, prompt_length=50, suffix=(LARGE_TOKEN + 3,)
    ),
    "scaling from position 2048": LookAlike(
        scores("s * (1 + 2 * (at >= 2048))"), "tokens", prompt_length=2100
    ),
    "a clip in one layer": LookAlike(
        hook(
            "clip = lambda _, args: (args[0].clamp(-30, 30),)",
            "model.model.layers[2].mlp.down_proj.register_forward_pre_hook(clip)",
        ),
        "layers.2.mlp.down_proj.weight on large values",
        prompt_length=50,
        suffix=(LARGE_TOKEN + 3,),
    ),
    "a norm that gives up on large values": LookAlike(
        hook(
            "change = lambda _, args, y: torch.where(args[0].abs().amax(-1, True) > 900, -y, y)",
            "model.model.norm.register_forward_hook(change)",
        ),
        BRANCHES_ON_VALUES,
        prompt_length=50,
        suffix=(LARGE_TOKEN,),
    ),
    "positions that restart after EOS": LookAlike(
        RESTART, USES_TOKEN_IDS, prompt_length=700, suffix=(2, 5, 6, 7)
    ),
    "padding that is masked by its id": LookAlike(
        NO_PADS, USES_TOKEN_IDS, prompt_length=300, suffix=(0,) * 300 + (7,)
    ),
    "a range of ids that is scaled": LookAlike(
        hook("on_embedding(model, lambda i, y: y * (1 - 3 * ((i > 369) & (i < 375)))[..., None])"),
        USES_TOKEN_IDS,
        prompt_length=50,
        suffix=(370, 371),
    ),
    "dynamic NTK in the code": LookAlike(DYNAMIC_NTK, "tokens", prompt_length=1500),
    "a prompt's own length": LookAlike(
        scores("s * (3 if len(at) > 600 else 1)"),
        "--max-model-len 599 would avoid",
        prompt_length=700,
    ),
}

# These are only traced, because a prompt that shows the difference is long or rare.
TRACED = {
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
        USES_TOKEN_IDS,
    ),
    "a window of 20,000": LookAlike(masked("age >= 20_000"), None, LONG_CONTEXT),
    "blocks of 8,192": LookAlike(
        masked("at // 8192 != (at - age) // 8192"), "tokens", LONG_CONTEXT
    ),
    "a query scale from 16,384": LookAlike(
        scores("s * (1 + 0.001 * (at >= 16_384))"),
        "about 16385 tokens",
        {"max_position_embeddings": 1 << 20},
    ),
    "a query scale that creeps": LookAlike(
        scores("s * (1 + at / 2e7)"), "tokens", {"max_position_embeddings": 1 << 20}
    ),
    "a band of positions": LookAlike(
        scores("s * (1 + ((at - 5000).abs() < 3))"), "about 4998 tokens", LONG_CONTEXT
    ),
    "a band of lengths": LookAlike(
        scores("s * (2 if 3000 < s.shape[-1] < 3100 else 1)"), "tokens", LONG_CONTEXT
    ),
    "every thousandth step": LookAlike(
        scores("s * (2 if s.shape[-1] % 1000 == 0 else 1)"), "about 1000 tokens", LONG_CONTEXT
    ),
    "a band in a table": LookAlike(
        "TABLE = torch.ones(32_768)\nTABLE[7000:7010] = 2\n" + scores("s * TABLE[at]"),
        "about 7001 tokens",
        LONG_CONTEXT,
    ),
    "one key that is hidden": LookAlike(masked("at - age == 777"), "tokens", LONG_CONTEXT),
    "a window with attention sinks": LookAlike(
        masked("(age >= 1024) & (at - age >= 4)"), "tokens", LONG_CONTEXT
    ),
    "the late rows of a prompt": LookAlike(
        hook("def late(y): y[:, 900:] *= 2", "on_mlp(model, late)"), "about 900 tokens"
    ),
    "ids that are read in Python": LookAlike(
        hook("on_embedding(model, lambda ids, y: -y if 333 in ids[0].tolist() else y)"),
        USES_TOKEN_IDS,
    ),
    "ids that index a table": LookAlike(
        "TABLE = torch.ones(384, 1)\nTABLE[333] = 2\n"
        + hook("on_embedding(model, lambda ids, y: y * TABLE[ids])"),
        USES_TOKEN_IDS,
    ),
    "ids that are only checked for a label's value": LookAlike(
        hook("on_embedding(model, lambda ids, y: y * (ids != -100)[..., None])"), None
    ),
    "a narrow band of values": LookAlike(
        hook("on_mlp(model, lambda y: y * (1 + ((y - 77).abs() < 1e-6)))"), BRANCHES_ON_VALUES
    ),
    "a value that is read in Python": LookAlike(
        hook("on_mlp(model, lambda y: y * 2 if y.max().item() > 1e9 else y)"), BRANCHES_ON_VALUES
    ),
    "a rare random draw": LookAlike(
        hook("on_mlp(model, lambda y: y * (torch.rand(()) > 1e-6))"), "random numbers"
    ),
}


def save_look_alike(tmp_path, code, config_values=None):
    """Save a tiny Llama with custom code.

    Return its folder, a plain Llama with the same weights, and the model that the code defines.
    """
    folder, plain = save_tiny(tmp_path, "llama", num_hidden_layers=4, max_position_embeddings=2560)
    _reserve_channel_for_large_values(plain.model)
    plain.save_pretrained(folder)
    source = LLAMA_WITH_HOOKS + textwrap.dedent(code)
    saved_config = give_own_code(folder, source, **(config_values or {}))

    # The code registers its attention function under its module's name, which must be unique.
    namespace = {"__name__": f"look_alike_{abs(hash(tmp_path))}"}
    exec(source, namespace)
    config = plain.config.from_dict(saved_config)
    custom = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    custom.load_state_dict(plain.state_dict())
    namespace["hook"](custom)
    custom.config._attn_implementation_internal = namespace["__name__"]
    return folder, plain, custom.eval()


def _reserve_channel_for_large_values(model):
    """Make channel 0 of the residual zero, except for the tokens from `LARGE_TOKEN` on."""
    embeddings = model.embed_tokens.weight.data
    embeddings[:, 0] = 0
    embeddings[LARGE_TOKEN : LARGE_TOKEN + 6, 0] = torch.tensor([1000, 1, -1, 2, -2, 3])
    for layer in model.layers:
        layer.self_attn.o_proj.weight.data[0] = 0
        layer.mlp.down_proj.weight.data[0] = 0
        layer.input_layernorm.weight.data[0] = 12
    model.layers[2].post_attention_layernorm.weight.data[0] = 300
