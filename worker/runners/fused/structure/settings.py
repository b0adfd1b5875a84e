"""The config: a source of candidates, and a list of things that must be accounted for."""

import copy
import math
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from transformers import PreTrainedConfig

from worker.runners.fused.decoder import UnsupportedError

# Settings whose effect is nothing at inference, or shows in the sizes or in any forward.
_ACCOUNTED = re.compile(
    r"_.*|.*(drop|init|jitter|aux_loss|checkpointing|fp32|dtype|flash|fusion|cache).*"
    r"|(pad|bos|eos)_token_id|(use_)?return_dict|model_type|is_(decoder|causal)|verbose|tie_.*"
    r"|(bf|fp)(16|32)|max_length|(attn|attention)_(impl.*|type|layers)|(mlp_)?layer(s_block)?_types?"
    r"|(.*_)?(act|activation)(_.*)?|(.*_)?bias(es)?(_.*)?|.*(norm|_ln|eps).*"
    r"|.*(rope|rotary|alibi).*|.*parallel.*|positions|(.*_)?pos(ition)?_(emb|enc).*(?<!s)"
    r"|(.*_)?multi_?query(_.*)?|new_decoder_architecture|original_max_position_embeddings"
    r"|(.*_)?(sliding_)?window(_size|_pattern|_layers)?|(.*_)?(softcapping|cap)|clip_qkv"
    r"|(.*_)?(multipliers?|scal(e|ar|ing))(_.*)?|mlp_ratio|expansion_ratio|(.*_)?glu"
    r"|(decoder_sparse_step|first_k_dense_replace|mlp_only_layers|moe_layer_.*|.*_shared_experts)"
    r"|use_dynamic_ntk|use_logn_attn"  # these start past the original context
)
_MODEL_CODE = re.compile(r"(transformers\.models\.\w+|checkpoint_code_\w+)\.(?!configuration)")


class Settings:
    def __init__(self, config: Any) -> None:
        """`whole` is a copy. Its `config`, for text, notes what the model's own code reads."""
        read: set[str] = set()
        self.whole = copy.deepcopy(config)
        own = self.whole.get_text_config()
        cls: Any = type(own)

        def getattribute(config: object, name: str) -> object:
            if _MODEL_CODE.match(sys._getframe(1).f_globals.get("__name__", "")):
                read.add(cls.attribute_map.get(name, name))
            return cls.__getattribute__(config, name)

        own.__class__ = type(cls.__name__, (cls,), {"__getattribute__": getattribute})
        self.config, self._read = own, read
        self._values = dict(vars(own))

    def numbers(self, pattern: str = "") -> list[float]:
        """The positive ones whose name has the pattern, at any depth."""
        named = (v for name, v in _leaves(self._values) if re.search(pattern, name))
        return list(dict.fromkeys(v for v in named if type(v) in (int, float) and 0 < v < math.inf))

    def tables(self) -> list[dict[str, Any]]:
        outer = [value for value in self._values.values() if isinstance(value, dict)]
        return outer + [
            value for table in outer for value in table.values() if isinstance(value, dict)
        ]

    def snap(self, measured: float, *likely: float, within: float = 1e-4) -> float:
        """The number that a measurement stands for, if the config or `likely` has it."""
        numbers = self.numbers()
        for value in (*likely, *numbers, *(1 / n for n in numbers), *(n**-0.5 for n in numbers)):
            if abs(measured - value) <= within * abs(value):
                return value
        return measured

    def require_accounted(self, found: Collection[float]) -> None:
        """A switch may act where no probe goes. One that is off is taken to do nothing."""
        for name, value in _leaves({k: v for k, v in self._values.items() if k in self._read}):
            is_found = type(value) in (int, float) and (value == 1 or value in found)
            if value and not is_found and not any(map(_ACCOUNTED.fullmatch, name.split("."))):
                raise UnsupportedError(f"its code reads {name}={value!r}, whose effect is unknown")


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            table = item
            if isinstance(item, PreTrainedConfig):
                table = {k: v for k, v in vars(item).items() if k not in vars(PreTrainedConfig())}
            if isinstance(table, dict):
                yield from _leaves(table, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", item
