"""This module finds the weights of a model that the Triton matmul can multiply by."""

from torch import Tensor, nn

from worker.model.spec import Decoder, MoE, Projection, find_parts
from worker.quantization.linear.base import DeviceMatrix
from worker.quantization.linear.device_weight import DeviceWeight
from worker.quantization.linear.tensor import PackedStack, PackedTensor


def device_matrix_of(weight: Tensor) -> DeviceMatrix | None:
    """Return the quantized matrix behind a weight, or None if the weight holds floats."""
    if isinstance(weight, PackedTensor) and isinstance(weight.matrix, DeviceMatrix):
        return weight.matrix
    return None


def device_weight_of(projection: Projection) -> DeviceWeight | None:
    """Return a projection's weight and bias, or None if it is more than a matmul by those."""
    weight = projection.weight
    if projection.forward is not None:
        return None
    if not isinstance(weight, PackedTensor):
        return DeviceWeight.of_floats(weight).with_bias(projection.bias)
    matrix = device_matrix_of(weight)
    described = matrix.device_weight() if matrix and not weight.transposed else None
    return described.with_bias(projection.bias) if described else None


def dense_matrices(decoder: Decoder) -> list[DeviceMatrix]:
    """Return the quantized matrices that a decoder multiplies by, except its experts'."""
    projections = [decoder.lm_head, *find_parts(decoder.layers, Projection)]
    if decoder.per_layer_embedding is not None:
        projections.append(decoder.per_layer_embedding.projection)
    experts = tuple(moe.experts for moe in find_parts(decoder, MoE))
    of_experts = set(find_parts(experts, Projection))
    return _matrices([each.weight for each in projections if each not in of_experts])


def model_matrices(model: nn.Module) -> list[DeviceMatrix]:
    """Return the quantized matrices that a model's own forward multiplies by."""
    weights: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            continue
        for parameter in module.parameters(recurse=False):
            weights.extend(parameter.experts if isinstance(parameter, PackedStack) else [parameter])
    return _matrices(weights)


def _matrices(weights: list[Tensor]) -> list[DeviceMatrix]:
    matrices = dict.fromkeys(device_matrix_of(weight) for weight in weights)
    return [matrix for matrix in matrices if matrix is not None]
