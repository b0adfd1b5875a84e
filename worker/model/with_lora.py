"""This module connects a decoder's projections to the LoRA layers of the model's modules."""

from dataclasses import replace

from worker.lora.layers import LoRAManager
from worker.model.spec import (
    Decoder,
    LatentAttention,
    Projection,
    UnsupportedError,
    find_parts,
    map_parts,
)


def with_adapters(decoder: Decoder, adapters: LoRAManager) -> Decoder:
    """Return a copy of the decoder whose projections apply each row's adapter.

    Raise `UnsupportedError` if an adapter targets a module that is not one of the projections.
    """
    lora_layers = adapters.layers_by_path
    paths = _module_paths(decoder)
    supported_paths = set(paths.values())
    for path, lora_layer in lora_layers.items():
        if path not in supported_paths:
            name = adapters.names[min(lora_layer.weights_by_adapter)]
            raise UnsupportedError(f"the adapter {name} changes {path}")

    def attach_lora_layer(projection: Projection) -> Projection:
        path = paths.get(projection)
        if path is None or path not in lora_layers:
            return projection
        return replace(projection, forward=lora_layers[path])

    # A LoRA layer runs the embedding's own forward, which applies `embed_scale` if it has one. The
    # decoder must not apply that scale a second time.
    embedding_scale = decoder.embedding_scale
    if embedding_layer := lora_layers.get(paths[decoder.embedding]):
        embedding_scale /= float(getattr(embedding_layer.module, "embed_scale", 1))

    adapted = map_parts(decoder, Projection, attach_lora_layer)
    return replace(adapted, adapters=adapters, embedding_scale=embedding_scale)


def _module_paths(decoder: Decoder) -> dict[Projection, str]:
    """Map each projection that can take an adapter to the path of its module in the model."""
    projections = [decoder.embedding, decoder.lm_head]
    for layer in decoder.layers:
        projections += find_parts((layer.mixer, layer.mlp, layer.per_layer_input), Projection)
        if isinstance(layer.mixer, LatentAttention):
            projections.remove(layer.mixer.kv_up)  # The backends absorb it into other matrices.
    if decoder.per_layer_embedding is not None:
        projections.append(decoder.per_layer_embedding.projection)
    return {projection: projection.name.removesuffix(".weight") for projection in projections}
