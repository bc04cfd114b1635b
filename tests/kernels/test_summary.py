"""Every instruction set, and the torch fallback, against exact arithmetic in Python."""

import math
import struct

import numpy as np
import pytest
import torch

from opscope.kernels import _native, strided, torch_summary
from opscope.kernels.isa import usable_isas
from opscope.kernels.summary import SUMMARY

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
MASK = 2**64 - 1


@pytest.fixture(params=usable_isas())
def summarise(request):
    def run(tensor, threads=1):
        if request.param == "torch":
            record = torch_summary.summarise(tensor).numpy().tobytes()
        else:
            memory = tensor.data_ptr(), strided.DTYPE_CODES[tensor.dtype], tensor.shape
            record = _native.summarise(*memory, tensor.stride(), threads, None)
        return np.frombuffer(record, SUMMARY)[0]

    if request.param != "torch":
        _native.use_isa(request.param)
    yield run
    _native.use_isa(strided.ISA if strided.ISA != "torch" else usable_isas()[0])


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def check_statistics(record, tensor):
    values = tensor.flatten().tolist()
    finite = [float(v) for v in values if math.isfinite(v)]
    assert record["count"] == len(values)
    assert record["nan_count"] == sum(v != v for v in values)
    assert record["pos_inf_count"] == values.count(math.inf)
    assert record["neg_inf_count"] == values.count(-math.inf)
    assert record["min"] == min(finite, default=math.inf)
    assert record["max"] == max(finite, default=-math.inf)
    size = math.fsum(map(abs, finite))
    assert record["sum"] == pytest.approx(math.fsum(finite), rel=0, abs=1e-14 * size)
    assert record["abs_sum"] == pytest.approx(size, rel=1e-13, abs=0)
    assert record["square_sum"] == pytest.approx(math.fsum(v * v for v in finite), rel=1e-13, abs=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [0, 1, 7, 511, 512, 513, 5000])
def test_statistics_cover_the_finite_values(summarise, dtype, count):
    tensor = (noise(count).double() / 3 + 5).to(dtype)
    check_statistics(summarise(tensor), tensor)
    tensor[2::5] = -math.inf
    check_statistics(summarise(tensor), tensor)
    tensor[600::7], tensor[count // 2 :: 11] = math.nan, math.inf
    check_statistics(summarise(tensor), tensor)


def test_sums_are_as_accurate_as_float64(summarise):
    tensor = noise(600_000) + 1000
    check_statistics(summarise(tensor), tensor)


def test_extremes_neither_overflow_nor_vanish(summarise):
    for value in (torch.finfo(torch.float32).min, 1e-42):
        tensor = torch.full((2000,), value)
        record = summarise(tensor)
        check_statistics(record, tensor)
        assert np.isfinite(record["sketch"]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(summarise, dtype):
    tensor = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    check_statistics(summarise(tensor), tensor)
    numbers = tensor[~tensor.isnan()]
    assert summarise(numbers)["checksum"] == summarise(numbers.float())["checksum"]


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
)
def test_integers(summarise, dtype):
    tensor = (torch.arange(-700, 700) * 3_000_001).to(dtype)
    check_statistics(summarise(tensor), tensor)


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & MASK
    return x ^ (x >> 31)


def documented_checksum_and_sketch(values):
    """As docs/format.md defines them; stored runs depend on it."""
    checksum, sketch = mix(len(values)), [0.0] * 32
    for start in range(0, len(values), 512):
        block, draw = values[start : start + 512], mix(start // 512)
        padded = np.array(block + [-math.inf] * (512 - len(block)), np.float64).astype(np.float32)
        keyed = [(int(bits) + mix(i)) % 2**32 for i, bits in enumerate(padded.view(np.uint32))]
        block_hash = sum(a * b for a, b in zip(keyed[::2], keyed[1::2], strict=True))
        for i, value in enumerate(block):
            if isinstance(value, int) and abs(value) >= 2**53:
                block_hash += mix(value + mix(i))
            elif float(padded[i]) != value:
                block_hash += mix(int.from_bytes(struct.pack("<d", value), "little") + mix(i))
            flips = (draw >> 63) + (mix(i + 8 * (draw % 64)) >> 63)
            sketch[(i + (draw >> 8)) % 32] += value * (-1) ** flips
        checksum += mix(draw + block_hash)
    return checksum & MASK, sketch


@pytest.mark.parametrize(
    "tensor",
    [noise(1300), noise(700).double() / 3, torch.tensor([1, -5, 2**24 + 1, 2**60 + 1, -(2**62)])],
    ids=["float32", "float64", "int64"],
)
def test_checksum_and_sketch_follow_the_format(summarise, tensor):
    checksum, sketch = documented_checksum_and_sketch(tensor.tolist())
    record = summarise(tensor)
    assert int(record["checksum"]) & MASK == checksum
    np.testing.assert_allclose(record["sketch"], sketch, rtol=1e-12, atol=1e-12)


def test_layout_and_dtype_change_nothing(summarise):
    values = (noise(6, 50, 9) * 20).round()  # Small whole numbers fit every dtype.
    values[values == 0] = 1
    expected = summarise(values)
    spread = torch.zeros(6, 101, 9)
    spread[:, 1::2] = values
    layouts = [values.permute(2, 0, 1).contiguous().permute(1, 2, 0), spread[:, 1::2]]
    for same in [*layouts, *(layouts[0].to(dtype) for dtype in [*FLOATS, torch.int64, torch.int8])]:
        assert summarise(same).tobytes() == expected.tobytes()
    broadcast = values[:1].expand(4, 50, 9)
    assert summarise(broadcast).tobytes() == summarise(broadcast.contiguous()).tobytes()


def test_threads_change_nothing(summarise):
    tensor = noise(1_100_000)
    assert summarise(tensor, threads=2).tobytes() == summarise(tensor).tobytes()


def test_a_permutation_and_a_sign_flip_are_seen(summarise):
    tensor = noise(64, 96)
    tensor -= tensor.mean()
    original = summarise(tensor)
    for changed in (tensor.flip(0), tensor.roll(1, 1), -tensor):
        record = summarise(changed)
        assert record["checksum"] != original["checksum"]
        distance = np.linalg.norm(record["sketch"] - original["sketch"])
        assert 0.6 < distance / (changed - tensor).norm().item() < 1.5


def test_the_sketch_estimates_distance_even_for_one_bad_column(summarise):
    ratios = []
    for seed in range(40):
        tensor, error = noise(64, 768, seed=seed), noise(64, 768, seed=seed + 100) * 1e-3
        if seed % 2:
            error[:, torch.arange(768) != seed] = 0
        distance = np.linalg.norm(summarise(tensor + error)["sketch"] - summarise(tensor)["sketch"])
        ratios.append(distance / error.norm().item())
    assert np.mean(ratios) == pytest.approx(1, abs=0.08)
    assert np.std(ratios) < 0.17


def test_a_remembered_summary_is_never_stale():
    tensor, seen = noise(5000), {}
    memory = tensor.data_ptr(), 0, tensor.shape, tensor.stride()
    first = _native.summarise(*memory, 1, seen)
    assert _native.summarise(*memory, 1, seen) is first
    tensor[1234] = 99
    assert np.frombuffer(_native.summarise(*memory, 1, seen), SUMMARY)["max"] == 99


def test_gather_copies_in_logical_order():
    for dtype, code in strided.DTYPE_CODES.items():
        view = (noise(5, 7, 3) * 9).to(dtype).permute(2, 0, 1)[:, 1:, ::2]
        copy = _native.gather(view.data_ptr(), code, view.shape, view.stride())
        assert copy == view.contiguous().view(torch.uint8).numpy().tobytes()
