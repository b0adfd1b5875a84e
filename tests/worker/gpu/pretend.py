"""Pretend GPUs: tensors compute on the CPU, and their storage remembers a CUDA device.

What shows: tensors of different devices that meet, every copy and every wait of the host, memory,
and what a graph would have baked in. Triton's kernels run in its interpreter. What cannot show:
streams, races, and the real libraries' kernels.
"""

import contextlib
import sys
import weakref
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tests.worker.gpu import ptx
from worker.quantization.linear import tensor as packed
from worker.quantization.linear.tensor import PackedStack, PackedTensor

HOST = torch.device("cpu")
# Their result, or its shape, depends on values.
_WAITING = {
    *["item", "tolist", "equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select"],
    *["unique", "unique_consecutive", "bincount", "__bool__", "__int__", "__float__", "__index__"],
}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_SHAPE_ONLY = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_VIEWS = {"size", "dim", "stride", "__len__", "__getitem__"}
_UNFILLED = {"empty", "empty_like", "new_empty"}


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def home(tensor):
    if isinstance(tensor, PackedStack):
        return home(tensor.experts[0])
    if isinstance(tensor, PackedTensor):
        return home(tensor.matrix._codes) if hasattr(tensor.matrix, "_codes") else HOST
    with torch._C.DisableTorchFunction():
        if tensor.is_sparse or tensor.is_meta:
            return tensor.device
        return getattr(tensor.untyped_storage(), "home", HOST)


class Gpus(TorchFunctionMode):
    def __init__(self, count=2, memory=8 << 30):
        super().__init__()
        self.count, self.memory, self.current = count, memory, 0
        self.held, self.peak = Counter(), Counter()
        self.asked = set()  # the devices that CUDA would have made a context on
        self.events = []  # Each is a kind, such as "wait" or "replay", and the module at work.
        self.tape = None
        # The clock advances by 1 for each tensor that torch computes. By default a Triton matmul
        # loses to the plain one, which spares most tests the interpreter's time.
        self.clock, self.matmul_cost = 0, 1000
        self.is_timing = False  # A launch is then only counted, as the interpreter is slow.

    def install(self, setattr_):
        """Replace CUDA, by a function like `setattr`. Each thread must also enter this mode."""
        launch = interpreter.GridExecutor.__call__
        setattr_(interpreter.GridExecutor, "__call__", lambda *a, **k: self._launch(launch, a, k))
        setattr_(interpreter.InterpreterBuilder, "create_dot", _dot)
        setattr_(interpreter.InterpreterBuilder, "create_inline_asm", _inline_asm)
        # Three quarters of the interpreter's time would go to these two.
        setattr_(interpreter.InterpretedFunction, "__call__", _call_within_kernel)
        builder = interpreter.interpreter_builder
        setattr_(builder, "options", replace(builder.options, sanitize_overflow=False))
        linear = packed._linear

        def linear_within_mode(*arguments):  # torch turns the mode off within `__torch_dispatch__`.
            is_active = self in torch.overrides._get_current_function_mode_stack()
            with torch._C._EnableTorchFunction(), contextlib.nullcontext() if is_active else self:
                return linear(*arguments)

        setattr_(packed, "_linear", linear_within_mode)
        stream = SimpleNamespace(wait_stream=lambda _: None)
        card = {"name": "Pretend", "major": 8, "minor": 6, "multi_processor_count": 1}
        card |= {"memory_clock_rate": 9_000_000, "memory_bus_width": 384, "clock_rate": 1_700_000}
        for name, stand_in in {
            "device_count": lambda: self.count,
            "current_device": lambda: self.current,
            "set_device": lambda d: setattr(self, "current", self._index(d)),
            "device_of": lambda tensor: self._current_is(home(tensor)),
            "mem_get_info": lambda d: (self.memory - self.held[self._index(d)], self.memory),
            "get_device_capability": lambda d: (self._index(d), (8, 6))[1],
            "get_device_properties": lambda d: SimpleNamespace(**card, total_memory=self.memory),
            "memory_allocated": lambda d: self.held[self._index(d)],
            "max_memory_allocated": lambda d: self.peak[self._index(d)],
            "reset_peak_memory_stats": lambda d: self.peak.pop(self._index(d), None),
            "device": self._current_is,
            "Event": lambda **_: _Event(self),
            "_sleep": lambda cycles: None,
            "Stream": lambda _: stream,
            "current_stream": lambda _: stream,
            "stream": contextlib.nullcontext,
            "graph_pool_handle": object,
            "CUDAGraph": lambda: _Graph(self),
            "graph": self._capturing,
        }.items():
            setattr_(torch.cuda, name, stand_in)
        return self

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        is_packed = any(issubclass(kind, PackedTensor | PackedStack) for kind in types)
        if is_packed and torch._C._is_torch_function_enabled():
            return NotImplemented  # what they do in turn comes back here
        if name in ("__set__", "device", "_parse_to", *_SHAPE_ONLY):
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)
        if name == "__deepcopy__":
            func, args = Tensor.clone, args[:1]
        if name == "copy_":
            self._transfer(home(args[1]), home(args[0]), kwargs.get("non_blocking"))
            return self._call(func, args, kwargs)
        device = self._common_device(name, args, kwargs)
        if device.type == "cuda" and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if device.type == "cuda" and (name in _WAITING or (name == "where" and len(args) == 1)):
            self._transfer(device, HOST)
        is_capturing = self.tape is not None and device.type == "cuda" and name not in _VIEWS
        if is_capturing and device.index != self._capturing_on:
            raise RuntimeError(f"{name} ran on a GPU that is not capturing")
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            device = self._named(kwargs["device"])
            kwargs["device"] = HOST if device.type == "cuda" else device
        if name in ("tensor", "as_tensor", "new_tensor"):
            self._transfer(HOST, device)
        result = self._call(func, args, kwargs)
        if name in _UNFILLED and device.type == "cuda" and result.is_floating_point():
            result.fill_(torch.nan)
        if name not in _UNFILLED and any(home(tensor) == HOST for tensor in _tensors(result)):
            self.clock += 1
        return self._normalize_raw_fields(result, device, args)

    def _attribute(self, getter, tensor):
        field = getattr(getter.__self__, "__name__", "")
        if field in ("is_cuda", "is_cpu"):
            return home(tensor).type == field[3:]
        return (
            home(tensor)
            if field == "device"
            else self._normalize_raw_fields(getter(tensor), home(tensor))
        )

    def _move(self, name, args, kwargs):
        tensor, *rest = args
        like = _tensors(rest)
        if name in ("cpu", "cuda"):
            to, dtype = rest[0] if rest else name, None
        elif like:
            to, dtype = home(like[0]), like[0].dtype
        else:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            to, dtype, *_ = torch._C._nn._parse_to(*rest, **options)
        origin = home(tensor)
        to = origin if to is None else self._named(to)
        self._transfer(origin, to, kwargs.get("non_blocking"))
        real, copy = HOST if to.type == "cuda" else to, to != origin or kwargs.get("copy", False)
        moved = self._call(Tensor.to, (tensor, real, dtype or tensor.dtype), {"copy": copy})
        return self._normalize_raw_fields(moved, to)

    def _common_device(self, name, args, kwargs):
        tensors = _tensors(args, kwargs)
        if name in _INDEXING and home(args[0]).type == "cuda":
            indices = tree_leaves(args[1], lambda index: isinstance(index, list))
            on_host = [i for i in _tensors(indices) if home(i) == HOST]
            masks = [i for i in _tensors(indices) if i.dtype == torch.bool]
            if on_host or masks or any(isinstance(index, list) for index in indices):
                self._transfer(HOST, home(args[0]))
            tensors = [t for t in tensors if not any(t is index for index in on_host)]
        homes = {home(t) for t in tensors if t.dim() or home(t) != HOST}
        if len(homes) > 1 and any(device.type == "cuda" for device in homes):
            found = " and ".join(sorted(map(str, homes)))
            raise RuntimeError(f"Expected all tensors on one device, but {name} got {found}")
        return homes.pop() if homes else HOST

    def _transfer(self, origin, to, non_blocking=False):
        if origin != to and origin.type == to.type == "cuda":
            if self.tape is not None:
                raise RuntimeError("a copy between GPUs cannot be captured in the graph of one")
            self._note("across")
        if {origin.type, to.type} == {"cpu", "cuda"}:
            if self.tape is not None:
                raise RuntimeError("operation not permitted when stream is capturing")
            self._note("out" if to == HOST else "in")
            if not non_blocking:
                self._note("wait")

    def _note(self, kind):
        frame = sys._getframe()
        while frame.f_globals["__name__"].startswith((__name__, "torch.", "triton.")):
            frame = frame.f_back
        self.events.append((kind, frame.f_globals["__name__"]))

    def _call(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if self.tape is not None:
            self.tape.append((func, args, kwargs, result))
        return result

    def _launch(self, launch, args, kwargs):
        if {home(t) for t in _tensors(args, kwargs)} != {torch.device("cuda", self.current)}:
            raise ValueError("a pointer cannot be accessed from Triton on the current device")
        if self.tape is not None and self.current != self._capturing_on:
            raise RuntimeError("a kernel ran on a GPU that is not capturing")
        self._note("launch")
        executor, *arguments = args
        is_dense_matmul = executor.fn.__name__ == "multiply" and arguments[2] is None
        self.clock += self.matmul_cost if is_dense_matmul else 0.1
        if self.is_timing:
            return
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            self._call(launch, args, kwargs)

    def _normalize_raw_fields(self, result, device, given=()):
        """Give new storage its home, and count it."""
        for tensor in _tensors(result) if device.type == "cuda" else ():
            if home(tensor) == HOST and not any(tensor is t for t in _tensors(given)):
                with torch._C.DisableTorchFunction():
                    storage = tensor.untyped_storage()
                size, index = storage.nbytes(), self._index(device)
                if self.held[index] + size > self.memory:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                storage.home = device
                self.held[index] += size
                self.peak[index] = max(self.peak[index], self.held[index])
                weakref.finalize(storage, self.held.subtract, {index: size})
        return result

    def _named(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self._index(device)) if device.type == "cuda" else device

    def _index(self, device):
        index = device if isinstance(device, int) else torch.device(device).index
        self.asked.add(index := self.current if index is None else index)
        return index

    @contextlib.contextmanager
    def _current_is(self, device):
        usual, self.current = self.current, self._index(device)
        try:
            yield
        finally:
            self.current = usual

    @contextlib.contextmanager
    def _capturing(self, graph, *_):
        self.tape, self._capturing_on = graph.tape, self.current
        try:
            yield
        finally:
            self.tape = None


class _Graph:
    """Replays the very calls, on the very tensors: no Python between them runs again."""

    def __init__(self, gpus):
        self._gpus, self.tape = gpus, []

    def replay(self):
        self._gpus._note("replay")
        with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
            for func, args, kwargs, recorded in self.tape:
                fresh = func(*args, **kwargs)
                for old, new in zip(_tensors(recorded), _tensors(fresh), strict=True):
                    if old.untyped_storage() is not new.untyped_storage():
                        old.copy_(new)


class _Event:
    def __init__(self, gpus):
        self._gpus = gpus

    def record(self):
        self._gpus.is_timing = not self._gpus.is_timing
        self.time = self._gpus.clock

    def synchronize(self):
        self._gpus._note("wait")

    def elapsed_time(self, end):
        return end.time - self.time


def _inline_asm(builder, program, constraints, inputs, types, is_pure, pack):
    results = ptx.run(program, constraints, [handle.data for handle in inputs], pack)
    handle = interpreter.TensorHandle(results, interpreter.tl.uint32)
    return SimpleNamespace(get_result=lambda _: handle)


_own_dot = interpreter.InterpreterBuilder.create_dot


def _dot(builder, *operands, **options):
    """The interpreter would multiply the bits of bfloat16 values as integers."""
    wide = interpreter.tl.float32
    a, b = (builder.cast_impl(x, wide) if x.dtype != wide else x for x in operands[:2])
    return _own_dot(builder, a, b, *operands[2:], **options)


_own_call = interpreter.InterpretedFunction.__call__


def _call_within_kernel(function, *args, **options):
    """The interpreter patches the whole language again for each call. Once a launch is enough."""
    if interpreter.tl.core.is_builtin(interpreter.tl.core.full):
        return _own_call(function, *args, **options)
    return function.rewrite()(*args, **options)
