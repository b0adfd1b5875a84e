"""This module quantizes a model's matrices in one forward pass, and writes all of its tensors."""

import logging
import sys
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

from worker.calibration.formats import FORMAT_OF_BITS
from worker.calibration.gptq import QuantizedMatrix, quantize_matrix
from worker.calibration.hessian import Hessian
from worker.calibration.lazy_model import LazyModel, Passages, by_passage
from worker.calibration.output_hessian import OutputHessian
from worker.calibration.residual_stream import ResidualStream
from worker.calibration.sensitivity import Sensitivities, token_weights
from worker.calibration.writing import ShardWriter
from worker.errors import LoadError
from worker.loading.hardware import trim_heap

log = logging.getLogger(__name__)

_PROGRESS_LOG_LINES = 10  # Without a terminal, progress is logged about this many times.


def write_weights(
    model: LazyModel,
    passages: Passages,
    sensitivities: Sensitivities,
    bits: Mapping[str, int],
    lm_head: QuantizedMatrix | None,
    writer: ShardWriter,
) -> int:
    """Calibrate on the passages, write the checkpoint's tensors, and return their size in bytes.

    A matrix of 8 `bits` is written in floats, which a CPU rounds as it loads them. So is the
    lm_head, unless it is given.
    """
    _SequentialQuantizer(model, passages, sensitivities, bits, writer).run()
    _write_other_tensors(model, bits, lm_head, writer)
    writer.finish()
    return writer.nbytes


class _SequentialQuantizer:
    """This quantizes each matrix at the moment when the forward pass multiplies by it.

    The batch holds every passage twice. Its first half goes through the original weights, and its
    second through the quantized ones. Each matrix is first refitted, so that from the second half's
    inputs it gives the first half's outputs. It thereby repairs some of the error before it.
    """

    def __init__(
        self,
        model: LazyModel,
        passages: Passages,
        sensitivities: Sensitivities,
        bits: Mapping[str, int],
        writer: ShardWriter,
    ) -> None:
        self._model = model
        self._passages = passages
        self._sensitivities = sensitivities
        self._bits = bits
        self._writer = writer
        self._pending = {}
        for name, matrix in model.quantizable.items():
            if bits[name] in FORMAT_OF_BITS:
                self._pending[name] = matrix
        self._stream = ResidualStream(model)
        self._progress_bar = tqdm(total=len(self._pending), desc="Rounding")
        self._total = len(self._pending)
        self._is_in_original_half = False  # This is set while experts run on the first half alone.

    def run(self) -> None:
        self._stream.find_writers(self._passages[0])
        overrides = {name: partial(self._multiply, name) for name in self._pending}
        for module in self._model.experts_modules:
            module.forward = partial(self._run_experts_on_each_half, module.forward)
        try:
            with self._model.overriding(overrides), self._stream.watching():
                self._model.run_layers(self._passages * 2)
        finally:
            for module in self._model.experts_modules:
                del module.forward
        for name in list(self._pending):  # No text reaches these, so they have no calibration.
            self._quantize(name, self._take_weight(name), hessian=None)
        self._progress_bar.close()

    def _run_experts_on_each_half(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Run the halves apart, because an expert cannot tell from which one a token comes."""
        num_tokens = 2 * len(self._passages) * len(self._passages[0])
        if any(len(tensor) != num_tokens for tensor in inputs):
            return forward(*inputs)
        halves = [tensor.chunk(2) for tensor in inputs]
        self._is_in_original_half = True
        original = forward(*[first for first, _ in halves])
        self._is_in_original_half = False
        return torch.cat([original, forward(*[second for _, second in halves])])

    def _multiply(self, name: str, x: Tensor) -> Tensor:
        if self._is_in_original_half:
            return self._model.quantizable[name].multiply_original(x)
        weight = self._take_weight(name)
        halves = self._halves(x) if name in self._sensitivities else None
        if halves is None:  # This is an expert, or another matrix that sees only some tokens.
            return x @ self._quantize(name, weight, Hessian(x.reshape(-1, x.shape[-1]))).T

        original_inputs, inputs = halves
        sensitivity = self._sensitivities[name]
        weights_of_tokens = token_weights(sensitivity.by_token)
        hessian = Hessian(inputs.flatten(0, 1), weights_of_tokens, can_regress=True)
        outputs = torch.empty(*x.shape[:-1], len(weight))
        original_outputs, new_outputs = self._halves(outputs) or ()
        original_outputs.copy_(original_inputs @ weight.T)
        errors = original_outputs - inputs @ weight.T
        stream = self._stream.latest(len(weight))
        if name in self._stream.scale_by_matrix and stream is not None:
            original_stream, new_stream = self._halves(stream) or ()
            errors += (original_stream - new_stream) / self._stream.scale_by_matrix[name]
        refitted = weight + hessian.regress(errors.flatten(0, 1))
        del errors
        dequantized = self._quantize(name, refitted, hessian, sensitivity.output_hessian)
        new_outputs.copy_(inputs @ dequantized.T)
        return outputs

    def _halves(self, values: Tensor) -> tuple[Tensor, ...] | None:
        """Return views of the batch's two halves, each shaped [passages, tokens, features]."""
        view = by_passage(values, 2 * len(self._passages), len(self._passages[0]))
        return None if view is None else view.chunk(2)

    def _take_weight(self, name: str) -> Tensor:
        if name not in self._pending:
            raise ValueError(f"it multiplies by {name} more than once")
        weight = self._pending.pop(name).weight.float()
        if not weight.isfinite().all():
            raise LoadError(f"The checkpoint's {name}.weight holds NaN or infinite values.")
        return weight

    def _quantize(
        self,
        name: str,
        weight: Tensor,
        hessian: Hessian | None,
        output_hessian: OutputHessian | None = None,
    ) -> Tensor:
        """Quantize and write one matrix, and return its dequantized values."""
        quant_format = FORMAT_OF_BITS[self._bits[name]]
        dtype = self._model.stored_dtype
        quantized = quantize_matrix(weight, quant_format, hessian, dtype, output_hessian)
        self._writer.add(quantized.state_dict_entries(name))
        self._report_progress()
        trim_heap()  # The small results would otherwise pin gigabytes of freed activations.
        return quantized.dequantize()

    def _report_progress(self) -> None:
        self._progress_bar.update()
        log_interval = max(1, self._total // _PROGRESS_LOG_LINES)
        if len(self._pending) % log_interval == 0 and not sys.stderr.isatty():
            log.info("%d of %d matrices to go", len(self._pending), self._total)


def _write_other_tensors(
    model: LazyModel, bits: Mapping[str, int], lm_head: QuantizedMatrix | None, writer: ShardWriter
) -> None:
    """Write the embedding, the lm_head, the norms and all else that is left. Ties are kept."""
    tensors = {}
    for name, tensor in model.original_tensors.items():
        is_experts_stack = f"{name}.0" in bits
        if not is_experts_stack and bits.get(name.removesuffix(".weight")) not in FORMAT_OF_BITS:
            tensors[name] = tensor
    tied_to = getattr(model.model, "all_tied_weights_keys", {})
    written_storages: set[int] = set()
    for name, tensor in tensors.items():
        if name in tied_to and tensor.data_ptr() == tensors[tied_to[name]].data_ptr():
            continue
        if lm_head and model.lm_head and tensor.is_set_to(model.lm_head.weight):
            writer.add(lm_head.state_dict_entries(name.removesuffix(".weight")))
            continue
        storage = tensor.untyped_storage().data_ptr()
        if storage in written_storages:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        written_storages.add(storage)
        writer.add({name: tensor})
