"""A decoder whose projections take each row's adapter."""

from dataclasses import replace

from worker.runners.adapters import Adapters
from worker.runners.fused.decoder import Decoder, Projection, UnsupportedError, each, with_each


def with_adapters(d: Decoder, adapters: Adapters) -> Decoder:
    inner = each(tuple((layer.attention, layer.dense) for layer in d.layers), Projection)
    paths = {p: p.name.removesuffix(".weight") for p in (d.embedding, d.head, *inner)}
    for path in adapters.changed.keys() - paths.values():
        name = adapters.names[min(adapters.changed[path].changes)]
        raise UnsupportedError(f"the adapter {name} changes {path}")

    def adapted(p: Projection) -> Projection:
        changed = adapters.changed.get(paths.get(p, ""))
        return replace(p, own=changed) if changed else p

    table = adapters.changed.get(paths[d.embedding])
    within = float(getattr(table and table.module, "embed_scale", 1))  # its forward applies that
    d = with_each(d, Projection, adapted)
    return replace(d, adapters=adapters, embedding_scale=d.embedding_scale / within)
