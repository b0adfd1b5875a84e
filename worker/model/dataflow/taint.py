"""The taint tracker labels each tensor of a forward pass with what it is derived from.

It reports a violation if the code does one of these things, and the result is used:

- It uses token ids for anything but the embedding lookup.
- It rounds an activation or branches on its value, except to choose experts or test for overflow.
- It singles out a combination of chosen experts.
- It draws random numbers.

It also records the numbers that positions and lengths are compared with, and counts the arithmetic
that is done on activations.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from worker.compat import operands
from worker.compat.operands import OperandLog
from worker.model.dataflow import operations as ops
from worker.model.dataflow.call_site import call_site, is_inside_kernel
from worker.model.dataflow.comparisons import compared_operands
from worker.model.dataflow.findings import Comparison, Constants, Note, Observations, Origin, Taint
from worker.model.dataflow.idealization import Idealizer
from worker.model.dataflow.operations import Operation

_CONVERSIONS_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)

# Nearly every tensor has one of these two taints, so they are shared and compared by identity.
_CLEAN = Taint()
_ACTIVATION = Taint(Origin.ACTIVATIONS)


class TaintTracker(TorchDispatchMode):
    """The tracker is a dispatch mode, so it sees every tensor operation within `observing`.

    Taints belong to storages. So a view shares the taint of its base, and an in-place write to
    either one taints both.
    """

    def __init__(self, *, idealize: bool) -> None:
        """The tracker also rewrites operations if `idealize` is set: see idealization.py."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.constants = Constants()
        self.idealizer = Idealizer(enabled=idealize)
        self.vocab_size = 0
        # A ranking of at most this many activations is taken for a router's choice of experts.
        self.max_experts = 0
        self._observations = Observations()
        self._logs_comparisons = False
        self._last_was_tanh = False
        self._taints: WeakKeyDictionary[torch.UntypedStorage, Taint] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, because nothing is compiled here and skipping would import the compiler."""
        return False

    @contextmanager
    def observing(self, *, log_comparisons: bool = False) -> Iterator[Observations]:
        """Analyze the code that runs in the `with` block, and collect what is seen.

        Logging comparisons costs a pass over each operand, so it is meant for short sequences.
        """
        self._observations = Observations()
        self._logs_comparisons = log_comparisons
        python_log = self._observations.python_comparisons if log_comparisons else None
        with self, _UndispatchedCalls(self), operands.logging_to(python_log):
            yield self._observations

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the operations in the `with` block from the analysis."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        """Declare the origin of a tensor that was made out of the tracker's sight."""
        taint = _ACTIVATION if origin is Origin.ACTIVATIONS else Taint(origin)
        self._taints[tensor.untyped_storage()] = taint

    def record_matmul_input(self, tensor: Tensor) -> None:
        """Record that a tensor was multiplied by a weight matrix, out of the tracker's sight."""
        taint = self._taint_of(tensor)
        self._report(taint.notes, self._observations.tensor_comparisons)
        if taint.origin is Origin.TOKEN_IDS:
            self._observations.violations.append(_uses_token_ids("a matrix product"))

    def record_conversion_to_python(self, tensor: Tensor) -> None:
        """Record that a tensor's values were handed to Python or to NumPy."""
        taint = self._taint_of(tensor)
        self._report_escape("a conversion to Python", taint.origin, taint.notes)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        """Run one operation, and pass the taints of its inputs on to its outputs."""
        operation = Operation(func, ops.name_of(func), args, kwargs or {})
        ops.require_bounded_size(operation)
        self.idealizer.rewrite_arguments(operation)
        inputs = operation.input_tensors()
        taints = [self._taint_of(tensor) for tensor in inputs]
        if operation.name in ops.VIEWS and taints[0] is _ACTIVATION:
            return operation.run()  # This shortcut covers a third of all operations.

        origin = Origin.POSITIONS
        notes: frozenset[Note] = frozenset()
        for taint in taints:
            origin = max(origin, taint.origin)
            notes |= taint.notes
        if operation.name not in ops.MOVES:
            self._record_arithmetic(operation, origin)
        notes |= self._find_violations(operation, origin, taints)
        if self._logs_comparisons:
            notes |= self._find_comparisons(operation, origin, taints)

        result = operation.run()
        self.idealizer.zero_if_uninitialized(operation, result)
        outputs = ops.tensors_in([result])
        self._propagate(operation, outputs, origin, notes)
        self.idealizer.track_sinusoids(operation, inputs, outputs)
        return result

    def _taint_of(self, tensor: Tensor) -> Taint:
        if type(tensor) is torch.nn.Parameter and tensor.dim() < 2:
            return _CLEAN  # A bias or a norm's weight is the same for every input.
        if type(tensor) is not Tensor:
            return _ACTIVATION  # This is a weight matrix, or a tensor of a synthetic KV cache.
        return self._taints.get(tensor.untyped_storage(), _CLEAN)

    def _record_arithmetic(self, operation: Operation, origin: Origin) -> None:
        """Count an operation, and keep its scalars as candidates for the decoder spec."""
        scalars = operation.scalars()
        if operation.func is torch.ops.aten.pow.Scalar:
            self.constants.rotary_bases.update(scalars)
        if origin is not Origin.ACTIVATIONS:
            return
        self._observations.arithmetic[operation.name, scalars] += 1
        if operation.name in ops.CLAMPS:
            self.constants.clip_limits.update(abs(limit) for limit in scalars if limit)
        if operation.name == "mul" or "scaled_dot_product" in operation.name:
            self.constants.multipliers.update(scalar for scalar in scalars if scalar > 0)
        if operation.name == "mul" and self._last_was_tanh:  # A soft cap is `tanh(x / cap) * cap`.
            self.constants.softcaps.update(scalars)
        self._last_was_tanh = operation.name == "tanh"

    def _find_violations(
        self, operation: Operation, origin: Origin, taints: list[Taint]
    ) -> set[Note]:
        """Return the violations that the operation commits if its result is used."""
        name = operation.name
        input_origins = [taint.origin for taint in taints]
        violations: set[Note] = set()
        if ops.is_random(operation):
            violations.add(f"its code draws random numbers ({call_site()})")
        if origin is Origin.ACTIVATIONS and name in ops.ROUNDINGS and not is_inside_kernel():
            violations.add(_branches_on_activations(name))
        if input_origins.count(Origin.ROUTING) > 1 and ops.combines_conditions(operation):
            violations.add(
                f"its code singles out certain choices of experts ({name} at {call_site()})"
            )
        if Origin.TOKEN_IDS in input_origins and not self._is_allowed_on_ids(operation, origin):
            violations.add(_uses_token_ids(f"{name} at {call_site()}"))
        return violations

    def _is_allowed_on_ids(self, operation: Operation, origin: Origin) -> bool:
        """Return True if an operation on token ids treats every id alike, or embeds them."""
        if operation.name == "embedding":
            # The table must be one of the model's weights, and those are never plain tensors.
            return type(operation.args[0]) is not Tensor
        if origin is not Origin.TOKEN_IDS:
            return False
        if operation.name in ops.LOOKUPS:
            # The ids may be indexed, but they may not be the index into something else.
            return self._taint_of(operation.args[0]).origin is Origin.TOKEN_IDS
        if operation.name in ops.MOVES:
            return True
        return ops.is_constant_over_vocabulary(operation, self.vocab_size)

    def _find_comparisons(
        self, operation: Operation, origin: Origin, taints: list[Taint]
    ) -> set[Note]:
        """Return the comparisons that the operation makes, and record a table that it indexes."""
        if operation.name in ops.LOOKUPS and taints[0].origin is Origin.POSITIONS:
            self._observations.table_sizes.update(operation.args[0].shape)
        comparisons: set[Note] = set()
        for numbers in compared_operands(operation, origin):
            comparisons.add(Comparison(call_site(), numbers))
        return comparisons

    def _propagate(
        self, operation: Operation, outputs: list[Tensor], origin: Origin, notes: frozenset[Note]
    ) -> None:
        """Report the notes if they have reached Python or an activation, and taint the outputs."""
        if not outputs:
            self._report_escape(operation.name, origin, notes)
        elif operation.name in ops.SHAPED_BY_VALUES:
            self._report(notes, self._observations.python_comparisons)
        if origin is Origin.ACTIVATIONS:
            self._report(notes, self._observations.tensor_comparisons)
        for output in outputs:
            if type(output) is Tensor:
                taint = self._output_taint(operation, output, origin, notes)
                self._taints[output.untyped_storage()] = taint

    def _output_taint(
        self, operation: Operation, output: Tensor, origin: Origin, notes: frozenset[Note]
    ) -> Taint:
        if origin is Origin.ACTIVATIONS:
            return self._taint_from_activations(operation, output)
        if origin is Origin.TOKEN_IDS:
            return _taint_from_token_ids(operation, output, notes)
        if origin is Origin.POSITIONS and not notes:
            return _CLEAN
        return Taint(origin, notes)

    def _taint_from_activations(self, operation: Operation, output: Tensor) -> Taint:
        """Return the taint of a result of activations. An integer or a boolean is a decision."""
        if output.is_floating_point() or output.is_complex():
            return _ACTIVATION
        if operation.name in ops.OVERFLOW_TESTS or is_inside_kernel():
            return _CLEAN
        if operation.name in ops.RANKINGS and operation.args[0].shape[-1] <= self.max_experts:
            return Taint(Origin.ROUTING)
        violation = _branches_on_activations(operation.name)
        return Taint(Origin.POSITIONS, frozenset([violation]))

    def _report_escape(self, name: str, origin: Origin, notes: frozenset[Note]) -> None:
        """Report that a value has left torch, after which Python may branch on it."""
        self._report(notes, self._observations.python_comparisons)
        if origin is Origin.TOKEN_IDS:
            self._observations.violations.append(_uses_token_ids(f"{name} at {call_site()}"))
            return
        reveals_activations = origin is Origin.ACTIVATIONS and name not in ops.METADATA_QUERIES
        if reveals_activations and not is_inside_kernel():
            self._observations.violations.append(_branches_on_activations(name))

    def _report(self, notes: frozenset[Note], comparison_log: OperandLog) -> None:
        """Add notes to the observations, because the value that carries them is being used."""
        for note in notes:
            if isinstance(note, Comparison):
                comparison_log.add(note.site, note.operands)
            else:
                self._observations.violations.append(note)


class _UndispatchedCalls(TorchFunctionMode):
    """This mode tells the tracker of conversions to Python, and of matmuls that run in C.

    Neither of them passes through torch's dispatcher.
    """

    def __init__(self, tracker: TaintTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in _CONVERSIONS_TO_PYTHON:
            self._tracker.record_conversion_to_python(args[0])
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.linear:
            self._tracker.mark(result, Origin.ACTIVATIONS)
        return result


def _taint_from_token_ids(operation: Operation, output: Tensor, notes: frozenset[Note]) -> Taint:
    if operation.name not in ops.MOVES:
        # Either the result is the same for every id, or the notes already hold a violation.
        return Taint(Origin.POSITIONS, notes)
    if output.dtype not in (torch.int32, torch.int64):
        notes |= {_uses_token_ids(f"a cast at {call_site()}")}
    return Taint(Origin.TOKEN_IDS, notes)


def _uses_token_ids(use: str) -> str:
    return f"its code uses token ids for more than the embedding lookup ({use})"


def _branches_on_activations(operation_name: str) -> str:
    return f"its code branches on the values of activations ({operation_name} at {call_site()})"
