"""This module quantizes a model's matrices in one forward pass, and writes all of its tensors."""

import logging
import sys
import weakref
from functools import partial

from torch import Tensor
from transformers.utils.logging import tqdm

from worker.calibration.lazy_model import LazyModel, Passages
from worker.calibration.nf4 import Hessian, quantize_matrix
from worker.calibration.writing import ShardWriter
from worker.errors import LoadError

log = logging.getLogger(__name__)

_PROGRESS_LOG_LINES = 10  # Without a terminal, progress is logged about this many times.


def write_weights(model: LazyModel, passages: Passages, writer: ShardWriter) -> int:
    """Calibrate on the passages, write the checkpoint's tensors, and return their size in bytes."""
    _SequentialQuantizer(model, writer).run(passages)
    _write_unquantized_tensors(model, writer)
    writer.finish()
    return writer.nbytes


class _SequentialQuantizer:
    """This quantizes each matrix at the moment when the forward pass multiplies by it.

    The pass goes on with the quantized values, so each matrix is calibrated on the inputs that it
    will get from the quantized matrices before it.
    """

    def __init__(self, model: LazyModel, writer: ShardWriter) -> None:
        self._model = model
        self._writer = writer
        self._pending = dict(model.quantizable)
        self._progress_bar = tqdm(total=len(self._pending), desc="Rounding")
        self._last_inputs: weakref.ref[Tensor] | None = None
        self._last_hessian: Hessian | None = None

    def run(self, passages: Passages) -> None:
        for name, matrix in self._model.quantizable.items():
            matrix.weight_override = partial(self._quantize, name)
        self._model.run_layers(passages)
        for name in list(self._pending):  # No text reaches these, so they have no calibration.
            self._quantize(name, inputs=None)
        self._progress_bar.close()
        for matrix in self._model.quantizable.values():
            matrix.weight_override = None

    def _quantize(self, name: str, inputs: Tensor | None) -> Tensor:
        """Quantize and write one matrix, and return its dequantized values."""
        if name not in self._pending:
            raise ValueError(f"it multiplies by {name} more than once")
        hessian = None
        if inputs is not None:
            hessian = self._hessian_of(inputs)
        weight = self._pending.pop(name).weight
        if not weight.isfinite().all():
            raise LoadError(f"The checkpoint's {name}.weight holds NaN or infinite values.")
        quantized, dequantized = quantize_matrix(weight, hessian, self._model.stored_dtype)
        self._writer.add(quantized.state_dict_entries(f"{name}.weight"))
        self._report_progress()
        return dequantized

    def _hessian_of(self, inputs: Tensor) -> Hessian:
        """Return the inputs' Hessian, which is reused if the last matrix had the same tensor."""
        if self._last_hessian and self._last_inputs and self._last_inputs() is inputs:
            return self._last_hessian
        self._last_hessian = None  # Its memory is freed before the next one is computed.
        self._last_inputs = weakref.ref(inputs)
        self._last_hessian = Hessian(inputs.reshape(-1, inputs.shape[-1]).float())
        return self._last_hessian

    def _report_progress(self) -> None:
        self._progress_bar.update()
        total = len(self._model.quantizable)
        log_interval = max(1, total // _PROGRESS_LOG_LINES)
        if len(self._pending) % log_interval == 0 and not sys.stderr.isatty():
            log.info("%d of %d matrices to go", len(self._pending), total)


def _write_unquantized_tensors(model: LazyModel, writer: ShardWriter) -> None:
    """Write the embedding, the norms and all else that stays in floats. Tied weights go once."""
    tensors = {}
    for name, tensor in model.original_tensors.items():
        if name.removesuffix(".weight") not in model.quantizable:
            tensors[name] = tensor
    tied_to = getattr(model.model, "all_tied_weights_keys", {})
    written_storages: set[int] = set()
    for name, tensor in tensors.items():
        if name in tied_to and tensor.data_ptr() == tensors[tied_to[name]].data_ptr():
            continue
        storage = tensor.untyped_storage().data_ptr()
        if storage in written_storages:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory.
        written_storages.add(storage)
        writer.add({name: tensor})
