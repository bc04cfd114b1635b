"""Every kind of tensor gets a row, by some path."""

import math

import pytest
import torch
from models import assert_clean, rows
from torch import nn

import opscope

VALUES = torch.tensor([[0.0, -2.0, 0.0], [4.0, 0.0, 1.0]])


class Tagged(torch.Tensor):
    pass


def record(out, tensor):
    model = nn.Identity()
    with opscope.dump(model, out, task="all"):
        assert model(tensor) is tensor
    assert_clean(out)
    return rows(out, role="output")[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.float8_e5m2).t().contiguous().t(),
        lambda x: x.to(torch.int8),
        lambda x: x.double(),
        lambda x: x.bfloat16(),
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.as_subclass(Tagged),
        lambda x: torch.complex(x, -x).conj().imag,
        lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.qint8),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]]),
        lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
    ],
)
def test_the_same_values_give_the_same_row(tmp_path, make):
    row, plain = record(tmp_path / "odd", make(VALUES)), record(tmp_path / "plain", VALUES)
    assert (row["min"], row["max"], row["mean"], row["l2_norm"]) == (-2, 4, 0.5, math.sqrt(21))
    assert [row[key] for key in ("shape", "checksum", "sketch")] == [
        plain[key] for key in ("shape", "checksum", "sketch")
    ]
    assert torch.equal(opscope.load_run(tmp_path / "odd").tensor("").float(), VALUES)


@pytest.mark.parametrize(
    ("tensor", "bounds", "norm"),
    [
        (torch.tensor(7.0), (7, 7), 7),
        (torch.tensor([True, False]), (0, 1), 1),
        (torch.tensor([3, 4]).to(torch.uint16), (3, 4), 5),
        (torch.tensor([3 - 4j], dtype=torch.complex128), (-4, 3), 5),
        (torch.tensor([3 - 4j]).conj(), (3, 4), 5),
        (torch.empty(0, 3), (None, None), 0),
        (torch.full((2, 2), -math.inf), (None, None), 0),
    ],
)
def test_values_come_back_as_they_were(out, tensor, bounds, norm):
    row = record(out, tensor)
    assert ((row["min"], row["max"]), row["l2_norm"]) == (bounds, norm)
    back = opscope.load_run(out).tensor("")
    assert (back.dtype, back.shape, back.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())


def test_nan_and_inf_are_counted_apart(out):
    row = record(out, torch.tensor([1, math.nan, math.inf, -math.inf, -math.inf, 3]))
    assert (row["nan_count"], row["inf_count"], row["neg_inf_count"], row["mean"]) == (1, 3, 2, 2)


def freed():
    tensor = torch.ones(10, 4)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "note"),
    [(lambda: torch.empty(8, 4, device="meta"), "meta"), (freed, "no storage")],
)
def test_a_tensor_without_values_has_only_its_shape(out, make, note):
    row = record(out, make())
    assert (row["shape"], row["note"], row["nan_count"], row["sketch"]) == (
        [8, 4],
        note,
        None,
        None,
    )


def test_a_huge_sparse_tensor_is_not_densified(out):
    row = record(
        out, torch.sparse_coo_tensor([[5], [6]], [2.5], (10**6, 10**6), check_invariants=True)
    )
    assert (row["max"], row["note"]) == (2.5, "stored values of sparse [1000000, 1000000]")


def test_vmap_and_grad(out):
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    per_sample = torch.func.vmap(torch.func.grad(lambda row: model(row).square().sum()))
    expected = per_sample(x)
    with opscope.dump(model, out, task="all", depth="kernel"):
        assert torch.equal(per_sample(x), expected)
    assert torch.equal(opscope.load_run(out).tensor("", "input"), x)
    assert_clean(out)
