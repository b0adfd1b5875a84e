"""Taint analysis of a forward: what each tensor is derived from.

A numerical trial samples inputs, so it misses whatever a rare token id or a rare value sets off.
This dispatch mode sees the operation that would set it off, whether or not it does.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from worker.compat import operands
from worker.compat.operands import OperandLog
from worker.model.dataflow import operations as ops

_OUTSIDE_THE_MODEL = ("torch.", "worker.")
_KERNELS = ("worker.kernels.", "worker.quantization.", "bitsandbytes.")
_EXPORTS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Source(IntEnum):
    """What a tensor is derived from. A result takes the highest source of its inputs."""

    POSITIONS = 0  # or lengths, or constants
    TOKEN_IDS = 1
    ROUTING = 2  # the indices of the chosen experts
    ACTIVATIONS = 3


@dataclass(frozen=True)
class Comparison:
    """The numbers that met in one operation on positions. A tensor is given by its maximum."""

    site: str
    operands: tuple[float, ...]


@dataclass(frozen=True)
class Taint:
    """The notes count only once they reach an activation or Python, so dead code is harmless."""

    source: Source = Source.POSITIONS
    notes: frozenset[str | Comparison] = frozenset()  # a string is a reason to decline


_CLEAN, _ACTIVATION = Taint(), Taint(Source.ACTIVATIONS)


@dataclass
class Observations:
    """What some forwards showed, apart from their results."""

    violations: list[str] = field(default_factory=list)
    in_python: OperandLog = field(default_factory=OperandLog)
    in_tensors: OperandLog = field(default_factory=OperandLog)
    arithmetic: Counter[tuple[str, tuple[float, ...]]] = field(default_factory=Counter)
    table_sizes: set[int] = field(default_factory=set)  # of constant tensors that were indexed


@dataclass
class Constants:
    """Numbers that the code used, as candidates for the parts."""

    rotary_bases: set[float] = field(default_factory=set)
    soft_caps: set[float] = field(default_factory=set)
    clips: set[float] = field(default_factory=set)


class Dataflow(TorchDispatchMode):
    def __init__(self, idealise: bool) -> None:
        """To `idealise` is to undo two habits of old code: weak masks and 16-bit cosines."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.constants = Constants()
        self.experts = 0  # the most that any layer has; only so many values may be ranked
        self.vocabulary = 0
        self.in_forward = False  # a constructor's empty tensors are weights, too large to fill
        self.has_idealised = False
        self._idealise = idealise
        self._seen = Observations()
        self._logs_operands = False
        self._follows_tanh = False
        self._sinusoids: WeakSet[torch.UntypedStorage] = WeakSet()
        self._taints: WeakKeyDictionary[torch.UntypedStorage, Taint] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and skipping would import the compiler

    @contextmanager
    def observing(self, log_operands: bool = False) -> Iterator[Observations]:
        """Logging operands costs a pass over each, so it is for short forwards."""
        self._seen = Observations()
        self._logs_operands = log_operands
        python_log = self._seen.in_python if log_operands else None
        with self, _Calls(self), operands.logging_to(python_log):
            yield self._seen

    @contextmanager
    def paused(self) -> Iterator[None]:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            yield

    def mark(self, tensor: Tensor, source: Source) -> None:
        taint = _ACTIVATION if source is Source.ACTIVATIONS else Taint(source)
        self._taints[tensor.untyped_storage()] = taint

    def consume(self, tensor: Tensor) -> None:
        """Note that a matrix was given this tensor."""
        taint = self._taint(tensor)
        self._commit(taint.notes, self._seen.in_tensors)
        if taint.source is Source.TOKEN_IDS:
            self._seen.violations.append(_uses_ids("a matrix product"))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = ops.name_of(func)
        kwargs = kwargs or {}
        ops.require_bounded(name, args)
        if self._idealise and (ideal := self._idealised(name, args, kwargs)):
            args, kwargs = ideal
            self.has_idealised = True
        inputs = ops.inputs_read(name, args, kwargs)
        taints = [self._taint(tensor) for tensor in inputs]
        if name in ops.VIEWS and taints[0] is _ACTIVATION:  # a third of all operations
            return func(*args, **kwargs)
        source = max((taint.source for taint in taints), default=Source.POSITIONS)
        notes = frozenset().union(*(taint.notes for taint in taints))
        notes |= self._inspect(func, name, args, kwargs, source, taints)

        result = func(*args, **kwargs)
        if name in ops.UNINITIALISED and self._idealise and self.in_forward:
            result.zero_()
            self.has_idealised = True
        outputs = ops.tensors_in([result])
        if not outputs:
            self._escape(name, source, notes)
        elif name in ops.SHAPED_BY_VALUES:
            self._commit(notes, self._seen.in_python)
        if source is Source.ACTIVATIONS:
            self._commit(notes, self._seen.in_tensors)
        for output in outputs:
            if type(output) is Tensor:
                taint = self._derive(name, args, output, source, notes)
                self._taints[output.untyped_storage()] = taint
        keeps_sinusoid = (name == "mul" or name in ops.MOVES) and self._are_sinusoids(inputs)
        if name in ("cos", "sin") or keeps_sinusoid:
            self._sinusoids.update(output.untyped_storage() for output in outputs)
        return result

    def _are_sinusoids(self, tensors: list[Tensor]) -> bool:
        plain = [tensor for tensor in tensors if type(tensor) is Tensor]
        count = sum(tensor.untyped_storage() in self._sinusoids for tensor in plain)
        return 0 < count == len(tensors)

    def _idealised(self, name: str, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Rounding a cosine is harmless, but rounding a position or a frequency changes angles."""
        if name not in ops.CASTS:
            return ops.with_strong_mask(name, args, kwargs)
        if self._are_sinusoids([args[0]]):
            return ops.without_narrowing(args, kwargs)
        return None

    def _taint(self, tensor: Tensor) -> Taint:
        if type(tensor) is torch.nn.Parameter and tensor.dim() < 2:  # the same for every input
            return _CLEAN
        if type(tensor) is not Tensor:  # a matrix, or a synthetic KV cache
            return _ACTIVATION
        return self._taints.get(tensor.untyped_storage(), _CLEAN)

    def _inspect(
        self, func: Any, name: str, args: Any, kwargs: Any, source: Source, taints: list[Taint]
    ) -> set[str | Comparison]:
        """Record an operation's constants, and return the notes that its result carries."""
        notes: set[str | Comparison] = set()
        if name not in ops.MOVES:
            scalars = ops.scalars_in(args, kwargs)
            if source is Source.ACTIVATIONS:
                self._seen.arithmetic[name, scalars] += 1
            self._collect_constants(func, name, scalars, source)
        if ops.is_random(func, name, args, kwargs):
            notes.add(f"its code draws random numbers ({_site()})")
        if source is Source.ACTIVATIONS and name in ops.ROUNDINGS and not _in_a_kernel():
            notes.add(_tests_values(name))
        routed = sum(taint.source is Source.ROUTING for taint in taints)
        if ops.combines_choices(name, routed):
            notes.add(f"its code singles out certain choices of experts ({name} at {_site()})")
        has_ids = any(taint.source is Source.TOKEN_IDS for taint in taints)
        if has_ids and not self._only_passes_ids(name, args, source):
            notes.add(_uses_ids(f"{name} at {_site()}"))
        if not self._logs_operands:
            return notes
        if name in ops.LOOKUPS and taints[0].source is Source.POSITIONS:
            self._seen.table_sizes.update(args[0].shape)
        is_table = source is Source.POSITIONS
        for numbers in ops.compared(name, args, kwargs, source is Source.ACTIVATIONS, is_table):
            notes.add(Comparison(_site(), numbers))
        return notes

    def _collect_constants(
        self, func: Any, name: str, scalars: tuple[float, ...], source: Source
    ) -> None:
        if func is torch.ops.aten.pow.Scalar:
            self.constants.rotary_bases.update(scalars)
        if source is not Source.ACTIVATIONS:
            return
        if name in ops.CLAMPS:
            self.constants.clips.update(abs(limit) for limit in scalars if limit)
        if name == "mul" and self._follows_tanh:
            self.constants.soft_caps.update(scalars)
        self._follows_tanh = name == "tanh"

    def _only_passes_ids(self, name: str, args: Any, source: Source) -> bool:
        if name == "embedding":
            return type(args[0]) is not Tensor
        if source is not Source.TOKEN_IDS:
            return False
        if name in ops.MOVES:  # the ids may be moved, but may not say what to move
            return name not in ops.LOOKUPS or self._taint(args[0]).source is Source.TOKEN_IDS
        return ops.is_constant_over_vocabulary(name, args, self.vocabulary)

    def _derive(
        self, name: str, args: Any, output: Tensor, source: Source, notes: frozenset[Any]
    ) -> Taint:
        if source is Source.TOKEN_IDS and name not in ops.MOVES:
            return Taint(Source.POSITIONS, notes)
        if source is Source.TOKEN_IDS and output.dtype not in (torch.int32, torch.int64):
            notes |= {_uses_ids(f"a cast at {_site()}")}
        if source is not Source.ACTIVATIONS:
            return Taint(source, notes) if source or notes else _CLEAN
        if output.is_floating_point() or output.is_complex():
            return _ACTIVATION
        if name in ops.OVERFLOW_TESTS or _in_a_kernel():
            return _CLEAN
        if name in ops.RANKINGS and args[0].shape[-1] <= self.experts:
            return Taint(Source.ROUTING)
        return Taint(Source.POSITIONS, frozenset([_tests_values(name)]))

    def export(self, tensor: Tensor) -> None:
        """Note that a tensor's values were handed to Python."""
        taint = self._taint(tensor)
        self._escape("a conversion to Python", taint.source, taint.notes)

    def _escape(self, name: str, source: Source, notes: frozenset[str | Comparison]) -> None:
        """A value has left torch, so Python may branch on it."""
        self._commit(notes, self._seen.in_python)
        if source is Source.TOKEN_IDS:
            self._seen.violations.append(_uses_ids(f"{name} at {_site()}"))
        elif source is Source.ACTIVATIONS and name not in ops.METADATA and not _in_a_kernel():
            self._seen.violations.append(_tests_values(name))

    def _commit(self, notes: frozenset[str | Comparison], log: OperandLog) -> None:
        for note in notes:
            if isinstance(note, str):
                self._seen.violations.append(note)
            else:
                log.add(note.site, note.operands)


class _Calls(TorchFunctionMode):
    """Sees what bypasses the dispatcher: conversions to Python, and products made in C."""

    def __init__(self, dataflow: Dataflow) -> None:
        super().__init__()
        self._dataflow = dataflow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            self._dataflow.export(args[0])
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.linear:
            self._dataflow.mark(result, Source.ACTIVATIONS)
        return result


def _uses_ids(how: str) -> str:
    return f"its code uses token ids for more than the embedding lookup ({how})"


def _tests_values(name: str) -> str:
    return f"its code branches on the values of activations ({name} at {_site()})"


def _in_a_kernel() -> bool:
    """True within a quantised product, which may look at values without the model knowing."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_KERNELS):
        frame = frame.f_back
    return frame is not None


def _site() -> str:
    """The file and line of the model's code that is running."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OUTSIDE_THE_MODEL):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
