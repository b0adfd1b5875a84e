"""This module lists the shims, which are the workarounds that old custom code needs."""

# Each shim's name maps to the change that it answers. Numbers are versions of transformers.
SHIMS = {
    "absent package": "old code imports packages that inference never calls",
    "demanded package": "old constructors insist on flash-attn even when they have a plain path",
    "flash switch": "old configs were published with flash-attn turned on",
    "sibling import": "transformers takes `import configuration_x` for a package to install",
    "removed helper": "4.35 to 5.0 removed mask, pruning, tracing and docstring helpers",
    "changed helper": "5.0 dropped the default rotary function and renamed mask arguments",
    "cache methods": "4.48 to 5.0 removed DynamicCache's legacy converters and length helpers",
    "config defaults": "5.0 stopped giving every config generation and token attributes",
    "__post_init__": "5.x made configs dataclasses, and took this name for its own method",
    "rope_scaling": "5.0 rewrites rope_scaling into rope_parameters",
    "post_init": "5.0 cannot load a model that never called post_init",
    "tied weights": "5.0 wants tied weights as a mapping, and ties nothing by itself",
    "buffers": "5.0 builds models on the meta device, which leaves computed tables unset",
    "load hooks": "5.0 loads without calling _load_from_state_dict or its pre-hooks",
    "_init_weights": "5.0 runs _init_weights after loading, over the loaded weights",
    "parameter dtype": "5.0 keeps a dtype that the code hard-wires for a parameter",
    "model methods": "4.50 to 5.0 removed get_head_mask and other PreTrainedModel methods",
    "GenerationMixin": "4.50 warns of each class that does not inherit it, each time it is built",
    "generation config": "4.50 stopped attaching it to such a class; 5.0 dropped its defaults",
    "auto class": "AutoModelForCausalLM does not look under other auto classes",
    "late vocabulary": "since 4.34 a tokenizer's base constructor reads its vocabulary",
    "special token ids": "5.0 gives a new id to a saved special token that get_vocab does not list",
    "padding_side": "4.45 added a padding_side argument to _pad",
    "tokenizer methods": "5.0 removed batch_encode_plus and additional_special_tokens",
    "added token decoding": "5.0 hands added tokens to convert_tokens_to_string",
    "slow tokenizer": "5.0 prefers a custom fast class, which may garble text",
    "add_bos_token": "5.0 ignores add_bos_token and add_eos_token beside a tokenizer.json",
}


class Shims:
    """This class records which shims one checkpoint has needed."""

    def __init__(self) -> None:
        self._applied: set[str] = set()

    @property
    def applied(self) -> list[str]:
        """Return the names of the shims that have acted, in the order of `SHIMS`."""
        return [name for name in SHIMS if name in self._applied]

    def apply(self, name: str) -> bool:
        """Record that a shim's symptom has shown, and return True if the shim should act.

        Every shim in `SHIMS` acts. The tests remove each one in turn, to show that it is needed.
        """
        self._applied.add(name)
        return name in SHIMS
