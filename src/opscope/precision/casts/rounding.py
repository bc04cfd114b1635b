"""A matrix through a number format and back, by whichever implementation can read it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opscope.precision.cast import Cast
from opscope.precision.casts.in_torch import Quantised, code_dtype
from opscope.precision.casts.native import try_natively
from opscope.precision.casts.results import Encoded, Measures, Rounded
from opscope.precision.casts.scales import MX_BIAS
from opscope.precision.scalars import Scalar
from opscope.torch_private.dispatcher import unobserved


def round_trip(
    matrix: Tensor,
    cast: Cast,
    *,
    columnwise: bool = False,
    scale: Scalar | None = None,
    seed: int = 0,
    measure: bool = False,
) -> Rounded:
    """Return a 2-D float tensor as the cast leaves it, in new float32 (float64 for float64).

    `columnwise` runs the blocks down dimension 0. `scale` is for delayed scaling, and `seed` for
    stochastic rounding. Autograd, autocast and dispatch modes see nothing of this.
    """
    values, amax, measures = _round(
        matrix, cast, columnwise, scale, seed, write=True, measure=measure
    )
    assert values is not None
    if matrix.dtype == torch.float64 or values.device != matrix.device:
        with unobserved():
            values = values.to(matrix.device, torch.promote_types(matrix.dtype, torch.float32))
    return Rounded(values, amax, measures if measure else None)


def measure_cast(
    matrix: Tensor,
    cast: Cast,
    *,
    columnwise: bool = False,
    scale: Scalar | None = None,
    seed: int = 0,
) -> Measures:
    """Return the measures of `round_trip` alone, which on the CPU writes nothing."""
    return _round(matrix, cast, columnwise, scale, seed, write=False, measure=True)[2]


def encode(
    matrix: Tensor,
    cast: Cast,
    *,
    columnwise: bool = False,
    scale: Scalar | None = None,
    seed: int = 0,
) -> Encoded:
    """Return the codes and scales behind `round_trip`."""
    _check(matrix, cast, scale)
    with unobserved():
        if not matrix.numel():
            codes = matrix.new_empty(matrix.shape, dtype=code_dtype(cast))
            return Encoded(codes, matrix.new_empty((0, 0), dtype=torch.float32), None)
        return Quantised(_readable(matrix), cast, columnwise, scale, seed).encoded()


def _check(matrix: Tensor, cast: Cast, scale: Scalar | None) -> None:
    if matrix.dim() != 2 or not matrix.is_floating_point():
        raise ValueError(f"a cast takes a 2-D float tensor, not {matrix.dtype} {[*matrix.shape]}")
    if scale is not None and cast.scaling != "delayed":
        raise ValueError(f"only delayed scaling takes a scale, not {cast.title}")


def _readable(matrix: Tensor) -> Tensor:
    return matrix.cpu() if matrix.is_mps else matrix  # It has neither float8 nor float64.


def _round(
    matrix: Tensor,
    cast: Cast,
    columnwise: bool,
    scale: Scalar | None,
    seed: int,
    *,
    write: bool,
    measure: bool,
) -> tuple[Tensor | None, Scalar, Measures]:
    _check(matrix, cast, scale)
    tally: Sequence[Scalar]
    with unobserved():
        if not matrix.numel():
            return matrix.new_empty(matrix.shape, dtype=torch.float32), 0.0, Measures()
        found = try_natively(matrix, cast, columnwise, scale, seed, write=write, measure=measure)
        if found:
            values, tally = found
        else:
            quantised = Quantised(_readable(matrix), cast, columnwise, scale, seed)
            values = quantised.values() if write else None
            numbers = [quantised.amax, *(quantised.tally() if measure else ())]
            tally = [number.item() for number in numbers] if numbers[0].is_cpu else numbers
        return values, tally[0], _measures(matrix, cast, *tally) if measure else Measures()


def _measures(matrix: Tensor, cast: Cast, amax: Scalar, *tally: Scalar) -> Measures:
    underflows, overflows, squared_error, *scale_invs = tally
    if cast.scaling in ("current", "block", "mx"):
        # These scales fit every finite value, though fmax * scale_inv may round to just below amax.
        overflows = overflows * (amax == math.inf)
    if cast.scaling == "mx":
        scale_invs = [_exponent(scale_inv) + MX_BIAS for scale_inv in scale_invs]
    return Measures(matrix.numel(), underflows, overflows, squared_error, *scale_invs)


def _exponent(power: Scalar) -> Scalar:
    return power.log2().round() if isinstance(power, Tensor) else math.log2(power)
