"""A decoder whose projections take each row's adapter."""

from dataclasses import replace

from worker.lora.layers import LoRAManager
from worker.model.spec import Decoder, Projection, UnsupportedError, find_parts, map_parts


def with_adapters(d: Decoder, adapters: LoRAManager) -> Decoder:
    inner = find_parts(tuple((layer.mixer, layer.mlp) for layer in d.layers), Projection)
    paths = {p: p.name.removesuffix(".weight") for p in (d.embedding, d.lm_head, *inner)}
    for path in adapters.changed.keys() - paths.values():
        name = adapters.names[min(adapters.changed[path].changes)]
        raise UnsupportedError(f"the adapter {name} changes {path}")

    def adapted(p: Projection) -> Projection:
        changed = adapters.changed.get(paths.get(p, ""))
        return replace(p, forward=changed) if changed else p

    table = adapters.changed.get(paths[d.embedding])
    within = float(getattr(table and table.module, "embed_scale", 1))  # its forward applies that
    d = map_parts(d, Projection, adapted)
    return replace(d, adapters=adapters, embedding_scale=d.embedding_scale / within)
