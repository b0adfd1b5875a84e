"""These are the labels that the taint analysis puts on tensors, and the results that it reports."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

from worker.compat.operands import OperandLog

# An operation on activations is identified by its name and its scalar arguments.
ArithmeticCounts = Counter[tuple[str, tuple[float, ...]]]


class Origin(IntEnum):
    """An origin is what a tensor is derived from. A result takes the highest among its inputs."""

    POSITIONS = 0  # This also covers lengths and constants.
    TOKEN_IDS = 1
    ROUTING = 2  # These are the indices of the chosen experts.
    ACTIVATIONS = 3


@dataclass(frozen=True)
class Comparison:
    """A comparison holds the numbers that met in one operation on positions or lengths.

    A tensor operand is represented by its largest magnitude.
    """

    site: str
    operands: tuple[float, ...]


# A note is either a comparison or a violation, which is a sentence that says why to decline.
Note = Comparison | str


@dataclass(frozen=True)
class Taint:
    """A taint is the label of one tensor's storage.

    Notes travel with the tensor, and are reported only when they reach an activation or Python.
    So code whose result is never used does no harm.
    """

    origin: Origin = Origin.POSITIONS
    notes: frozenset[Note] = frozenset()


@dataclass
class Observations:
    """Observations are what the analysis saw during one forward pass."""

    # Each violation says how the code depends on token ids, activation values or chance.
    violations: list[str] = field(default_factory=list)
    # These comparisons were made in Python, or their results were handed to Python.
    python_comparisons: OperandLog = field(default_factory=OperandLog)
    # These comparisons were made on tensors, and their results reached an activation.
    tensor_comparisons: OperandLog = field(default_factory=OperandLog)
    arithmetic: ArithmeticCounts = field(default_factory=Counter)
    # These are the axis sizes of the constant tensors that were indexed, such as a RoPE table.
    table_sizes: set[int] = field(default_factory=set)


@dataclass
class Constants:
    """Constants are numbers that the code used, kept as candidates for the decoder spec."""

    rotary_bases: set[float] = field(default_factory=set)
    softcaps: set[float] = field(default_factory=set)
    multipliers: set[float] = field(default_factory=set)  # These include attention's scales.
    clip_limits: set[float] = field(default_factory=set)
