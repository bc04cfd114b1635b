"""The scan that --until-nan runs on every output, against torch."""

import math

import pytest
import torch

from opscope.kernels import _native, strided
from opscope.kernels.peaks import NAN, NEG_INF, POS_INF, peak_of

VIEWS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[1:, ::3],
    lambda x: x[-1, -1],
    lambda x: x[:, None, -5:].expand(-1, 7, -1),
]


@pytest.fixture(params=_native.isas())
def isa(request):
    if strided.ISA == "torch":
        pytest.skip("the native loops are switched off")
    _native.use_isa(request.param)
    yield
    _native.use_isa(strided.ISA)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_peaks_and_flags(isa, dtype):
    limits = torch.finfo(dtype)
    values = torch.randn(600, 1003, generator=torch.Generator().manual_seed(0)).to(dtype)
    cases = {limits.min: 0, limits.tiny / 4: 0, math.inf: POS_INF, -math.inf: NEG_INF}
    for last, flags in [*cases.items(), (math.nan, NAN), (-math.nan, NAN)]:
        values[-1, -1] = last
        for view in VIEWS:
            expected = view(values).nan_to_num(0, 0, 0).abs().max().item()
            assert peak_of(view(values)) == (expected, flags)
