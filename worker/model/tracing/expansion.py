"""These functions extend what was found for a representative to the layers and blocks like it."""

from dataclasses import replace

from worker.model.spec import MLP, Attention, Decoder, Layer, Projection, Vector, map_parts
from worker.model.tracing.equivalence import MoEBlock
from worker.model.tracing.trials import AttentionOptions, with_options


def with_verified_options(
    decoder: Decoder, verified: Decoder, representative_layers: list[int]
) -> Decoder:
    """Give each layer the attention options that its representative was found with.

    `verified` has only the layers up to the last representative.
    """
    options_by_layer = []
    for representative in representative_layers:
        mixer = verified.layers[representative].mixer
        options = AttentionOptions()
        if isinstance(mixer, Attention):
            options = AttentionOptions(
                softcap=mixer.softcap,
                clip_qkv=mixer.clip_qkv,
                sliding_window=mixer.sliding_window,
                query_scale=mixer.query_scale,
            )
        options_by_layer.append(options)
    return with_options(decoder, options_by_layer)


def with_skipped_moe_blocks(decoder: Decoder, skipped: dict[MoEBlock, MoEBlock]) -> Decoder:
    """Give each skipped MoE block its own parameter names, in place of its representative's."""
    layers = list(decoder.layers)
    for block, representative in skipped.items():
        layer = layers[block.layer_index]
        layers[block.layer_index] = _rename_feed_forward(layer, representative.name, block.name)
    return replace(decoder, layers=tuple(layers))


def _rename_feed_forward(layer: Layer, old_prefix: str, new_prefix: str) -> Layer:
    """Return the layer with another prefix on the names of its feed-forward parameters.

    A model has thousands of experts, so this calls their constructors, which is faster than
    `replace` or `map_parts`.
    """

    def rename(name: str) -> str:
        return new_prefix + name.removeprefix(old_prefix)

    def rename_projection(projection: Projection) -> Projection:
        return Projection(
            name=rename(projection.name),
            expert_index=projection.expert_index,
            in_features=projection.in_features,
            out_features=projection.out_features,
            weight=projection.weight,
            bias=projection.bias,
        )

    def rename_mlp(mlp: MLP) -> MLP:
        up = tuple(map(rename_projection, mlp.up))
        down = rename_projection(mlp.down)
        return MLP(up, down, mlp.activation, mlp.gate_half, mlp.interleaved, mlp.clamped)

    moe = layer.moe
    assert moe is not None
    experts = tuple(map(rename_mlp, moe.experts))
    moe = replace(moe, router=rename_projection(moe.router), experts=experts)
    moe = map_parts(moe, Vector, lambda vector: Vector(rename(vector.name), vector.values))
    if moe.shared_gate is not None:
        moe = replace(moe, shared_gate=rename_projection(moe.shared_gate))
    shared_expert = rename_mlp(layer.mlp) if layer.mlp else None
    return replace(layer, mlp=shared_expert, moe=moe)
