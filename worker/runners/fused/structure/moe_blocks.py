"""Which layers have the same MoE block, so that only one of each kind has to be traced.

Two modules run the same operations if their classes, attributes, hooks and buffers are the same,
and so are those of their children. A block that knows its layer's index is a kind of its own.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from worker.loading.anatomy import expert_stacks, is_linear

_PLAIN = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class MoeBlock:
    layer: int
    name: str
    module: nn.Module
    experts: int


def find_moe_blocks(layers_name: str, layers: nn.ModuleList) -> dict[MoeBlock, MoeBlock]:
    """Return each block with the first one of its kind, which may be itself."""
    first_of_kind: dict[object, MoeBlock] = {}
    originals = {}
    for index, layer in enumerate(layers):
        for name, child in layer.named_children():
            if experts := max(map(_expert_count, child.modules())):
                block = MoeBlock(index, f"{layers_name}.{index}.{name}", child, experts)
                originals[block] = first_of_kind.setdefault(_fingerprint(child), block)
    return originals


def is_routing_bias(name: str, buffer: Tensor) -> bool:
    """True for a buffer that is a weight in all but name, such as `e_score_correction_bias`."""
    return buffer.dim() == 1 and name.endswith("bias") and buffer.is_floating_point()


def _expert_count(module: nn.Module) -> int:
    if stacks := expert_stacks(module):
        return len(getattr(module, next(iter(stacks))))
    if isinstance(module, nn.ModuleList) and len(module) > 1:
        return len(module) if any(map(is_linear, module[0].modules())) else 0
    return 0


def _fingerprint(value: object, name: str = "") -> object:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, nn.Module):
        return type(value), _fingerprint(vars(value))
    if isinstance(value, dict):
        return tuple((key, _fingerprint(item, str(key))) for key, item in value.items())
    if isinstance(value, list | tuple | set):
        return tuple(map(_fingerprint, value))
    if isinstance(value, Tensor):
        if value.is_meta or is_routing_bias(name, value):
            return value.shape
        return value.shape, tuple(value.flatten().tolist())
    return id(value)  # a config or a function, which is the same only if it is shared
