"""The number formats in play, and how much each can be off by."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from opscope.errors import InputError, closest
from opscope.ops.selector import Selector, parse_selectors
from opscope.ops.unit import Unit
from opscope.values.diff.rows import StoredTensor


@dataclass(frozen=True)
class Precision:
    name: str
    digits: int  # bits of the significand, the hidden one included
    # Below 2 ** (min_exponent - 1), the spacing shrinks no further.
    min_exponent: int = -100
    largest: float = math.inf
    # Where products are of integers.
    weight_bits: int | None = None
    activation_bits: int | None = None
    # In ggml, this many neighbours share a scale, and products are not quantised again.
    block: int | None = None
    # Each token and each channel of a weight has a scale, and products are not quantised again.
    per_row: bool = False

    @functools.cached_property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0**-self.digits

    @functools.cached_property
    def coarseness(self) -> float:
        """The same, or an integer grid's error relative to the top of its range."""
        return max(self.roundoff, 2.0 ** -(self.weight_bits or self.digits))

    def join(self, other: "Precision") -> "Precision":
        """Return a precision that allows for the errors of both."""
        if other is self:
            return self
        floats = min(self, other, key=lambda precision: precision.digits)
        integers = min(
            self, other, key=lambda p: (p.weight_bits or math.inf, not p.activation_bits)
        )
        if integers.weight_bits is None:
            return floats
        both = [precision for precision in (self, other) if precision.weight_bits is not None]
        return replace(
            integers,
            digits=floats.digits,
            min_exponent=floats.min_exponent,
            activation_bits=integers.activation_bits
            or self.activation_bits
            or other.activation_bits,
            per_row=all(precision.per_row for precision in both),
        )


FLOAT64 = Precision("float64", 53)
FLOAT32 = Precision("float32", 24, largest=3.4028234663852886e38)
_TF32 = Precision("tf32", 11, largest=FLOAT32.largest)
_BY_NAME = {
    precision.name: precision
    for precision in (
        FLOAT64,
        FLOAT32,
        _TF32,
        # A native block's activations are within 1e-6, which for small results is many roundoffs.
        Precision("fast-float32", 14, largest=FLOAT32.largest),
        Precision("bfloat16", 8, largest=3.3895313892515355e38),
        Precision("float16", 11, min_exponent=-13, largest=65504),
        # These are used with a scale, so their subnormals could lie anywhere.
        Precision("float8_e4m3fn", 4),
        Precision("float8_e5m2", 3),
        Precision("float4_e2m1fn", 2),
        Precision("int8", 24, weight_bits=8, activation_bits=8),
        Precision("int8-weights", 24, weight_bits=8),
        Precision("int8-per-token", 24, weight_bits=8, activation_bits=8, per_row=True),
        Precision("int8-weights-per-channel", 24, weight_bits=8, per_row=True),
        Precision("int4-weights", 24, weight_bits=4),
    )
}
_SHORT_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "float8_e4m3fn",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "int4": "int4-weights",
}
_STORED_AS = {"complex64": "float32", "complex32": "float16", "float8_e4m3fnuz": "float8_e4m3fn"}


@functools.cache
def of_dtype(dtype: str, device: str | None = None) -> Precision:
    """Whole numbers are exact, which here is the same as the finest format."""
    # cuDNN's convolutions use TF32 unless they are told not to, and a run does not say.
    if dtype == "float32" and device is not None and device.startswith("cuda"):
        return _TF32
    return FLOAT64 if "int" in dtype else _BY_NAME.get(_STORED_AS.get(dtype, dtype), FLOAT64)


def coarsest(rows: Iterable[StoredTensor]) -> Precision:
    kinds = {(row.dtype, row.device) for row in rows}
    return functools.reduce(
        Precision.join, (of_dtype(*kind) for kind in sorted(kinds, key=str)), FLOAT64
    )


def exact_in(rows: Iterable[StoredTensor]) -> Precision:
    """Return the 16-bit format that holds every row's extremes, if they are not just round."""
    extremes = {x for row in rows if row.is_float for x in (row.min, row.max) if x is not None}
    fractions = [math.frexp(value)[0] for value in extremes]
    for precision in (_BY_NAME["bfloat16"], _BY_NAME["float16"]):
        if all((fraction * 2**precision.digits).is_integer() for fraction in fractions):
            is_round = all((fraction * 2**4).is_integer() for fraction in fractions)
            return FLOAT64 if is_round else precision
    return FLOAT64


class Declared:
    """Precision that the dtypes do not show, such as quantisation inside a module."""

    def __init__(self, declared: str | Mapping[str, str] | None) -> None:
        by_place = {"in:.": declared} if isinstance(declared, str) else declared or {}
        if not isinstance(by_place, Mapping):
            raise InputError(
                f'precision: {declared!r} is no format; give "int8", or a dict of them'
            )
        self._rules: list[tuple[Selector, Precision]] = [
            (selector, _parse(name))
            for place, name in by_place.items()
            for selector in parse_selectors(place)
        ]
        self.selectors = [selector for selector, _ in self._rules]
        # The reference's, once that is open.
        self.units: Mapping[str, Unit] = {}
        self._known: dict[str, Precision] = {}
        self.recorded: Mapping[str, Precision] = {}
        # From the runs of tuned models: by module, and by each module that holds one of those.
        self._hidden: dict[str, Precision] = {}
        self._hidden_within: dict[str, Precision] = {}

    def as_typed(self) -> list[str]:
        """Spell each declaration as `--precision` takes it."""
        return [f"{selector.text}={precision.name}" for selector, precision in self._rules]

    def with_paths(self, formats: Mapping[str, str]) -> "Declared":
        """Add formats that were found, rather than typed, and so need not match anything."""
        both = Declared(None)
        both._rules = self._rules + [(Selector(p, path=p), _parse(f)) for p, f in formats.items()]
        both.selectors = self.selectors
        return both

    def with_recorded(self, recorded: Mapping[str, Precision]) -> "Declared":
        """Add what a run says of modules' own code, which does not hold for those inside them."""
        both = self.with_paths({})
        both.recorded = recorded
        return both

    def note_hidden(self, units: Iterable[Unit], rename: Callable[[str], str]) -> None:
        """Add the formats that a run's modules were seen to hide. `rename` gives our paths."""
        for unit in units:
            if (precision := _BY_NAME.get(unit.hidden_format or "")) is not None:
                _join_at(self._hidden, rename(unit.path), precision)
                for holder in unit.lineage():
                    _join_at(self._hidden_within, rename(holder.path), precision)

    def within(self, path: str) -> Precision:
        """Like `at`, but also allow for the hidden formats of the modules inside this one."""
        return self.at(path).join(self._hidden_within.get(path, FLOAT64))

    def with_all_hidden(self, precision: Precision) -> Precision:
        """Allow for every format that was declared, or that a module was seen to hide."""
        declared = [format for _, format in self._rules]
        return functools.reduce(Precision.join, [*self._hidden.values(), *declared], precision)

    def with_all_recorded(self, precision: Precision) -> Precision:
        return functools.reduce(Precision.join, self.recorded.values(), precision)

    def __bool__(self) -> bool:
        return bool(self._rules or self._hidden)

    def at(self, path: str) -> Precision:
        """Return what was declared for a module, or for any around it."""
        if path not in self._known:
            unit = self.units.get(path) or Unit(path, "", None)
            found = (
                precision
                for selector, precision in self._rules
                if any(selector.matches_place(holder, None) for holder in unit.lineage())
            )
            own = self.recorded.get(unit.path, FLOAT64).join(self._hidden.get(path, FLOAT64))
            self._known[path] = functools.reduce(Precision.join, found, own)
        return self._known[path]


def _join_at(by_path: dict[str, Precision], path: str, precision: Precision) -> None:
    by_path[path] = by_path.get(path, precision).join(precision)


def _parse(typed: object) -> Precision:
    word = str(typed).strip().lower().removeprefix("torch.")
    if (precision := _BY_NAME.get(_SHORT_NAMES.get(word, word))) is not None:
        return precision
    nearest = closest(word, [*_BY_NAME, *_SHORT_NAMES])
    raise InputError(
        f'precision: "{typed}" is no format; closest is "{nearest}". Use int8, int8-weights, '
        "int4-weights, e4m3, e5m2, bf16, fp16 or tf32"
    )
