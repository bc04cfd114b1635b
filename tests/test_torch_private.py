"""What we rely on in torch's private APIs, one test each, so that a new torch names what broke."""

import re
from pathlib import Path

import torch
from torch import nn

import opscope
from opscope.torch_private import autograd, compiler, dispatcher, functions, memory, modules

aten = torch.ops.aten


def test_no_other_module_uses_them():
    home = Path(opscope.__file__).parent
    pattern = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._(modules|parameters|version|base|schema)\b"
    )
    users = [file for file in home.rglob("*.py") if pattern.search(file.read_text())]
    assert {file.parent for file in users} == {home / "torch_private"}


def test_lazy_clone_marks_a_storage_until_it_is_written():
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    memory.make_copy_on_write(tensor)
    assert tensor.sum() == 4
    assert memory.is_copy_on_write(tensor)
    tensor.data.add_(1)
    assert not memory.is_copy_on_write(tensor)
    assert memory.read_only_address(tensor) == address


def test_version_and_base():
    base = torch.ones(4)
    view = base[1:].add_(1)
    assert (memory.version_of(base), memory.base_of(view) is base) == (1, True)


def test_functorch_wrappers_come_off():
    seen = []
    torch.vmap(lambda row: seen.append(memory.without_functorch(row).shape) or row)(
        torch.ones(3, 2)
    )
    assert seen == [(3, 2)]


def test_fake_tensors_have_no_values():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    assert memory.has_no_values(fake)
    assert not memory.has_no_values(torch.ones(1))


def test_wrappers_and_compiled_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import _common_utils

    linear = nn.Linear(1, 1)
    compiled = torch.compile(linear, backend="eager")
    for wrapper in (compiled, checkpoint_wrapper(linear), nn.DataParallel(linear)):
        assert modules.wrapped_module(wrapper) is linear
    assert _common_utils.FSDP_WRAPPED_MODULE == "_fsdp_wrapped_module"
    assert [modules.is_compiled(module) for module in (linear, compiled)] == [False, True]
    assert list(modules.own_parameters(linear)) == ["weight", "bias"]


def test_the_compilers_frame_callback_and_its_markers():
    active, traced = [], []

    def look():
        active.append(bool(compiler.compiler_callback()))

    def note():
        traced.append(True)

    compiler.never_compile(look, nor_callees=False)
    compiler.run_while_compiling(note)
    look()
    torch.compile(look, backend="eager")()
    compiled = torch.compile(lambda x: (note(), x + 1)[1], backend="eager", fullgraph=True)
    compiled(torch.ones(1)), compiled(torch.ones(1))
    assert (active, traced) == ([False, True], [True])


def test_dispatch_modes_schemas_and_decompositions():
    seen = []

    class Mode(dispatcher.ObservingMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(dispatcher.schema_of(func).name)
            return dispatcher.direct_call(func)(*args, **kwargs)

    x = torch.ones(2, 2)
    dispatcher.push_mode(Mode())
    try:
        with dispatcher.unobserved():
            x.neg()
        dispatcher.decomposition_of(aten.linear.default)(x, x)
    finally:
        dispatcher.pop_mode()
    assert seen == ["aten::t", "aten::mm"]
    assert dispatcher.decomposition_of(aten.mm.default) is None


def test_a_mode_can_learn_whether_its_caller_had_autocast_on():
    seen = []

    class Mode(dispatcher.ObservingMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            keys = dispatcher.autocast_keys_passed(func)
            seen.append(dispatcher.with_callers_autocast(keys, torch.is_autocast_enabled, "cpu"))
            return func(*args)

    x = torch.ones(1, 1, dtype=torch.bfloat16)
    with Mode():
        x.neg()
        with torch.autocast("cpu"):
            x.neg(), x.mm(x)
    assert seen == [False, True, False]


def test_node_numbers_and_the_way_into_backward(monkeypatch):
    number, running, calls = autograd.next_node_number(), [], []
    y = torch.ones(1, requires_grad=True) * 2
    assert (autograd.node_number(y.grad_fn), autograd.next_node_number()) == (number, number + 1)

    y.grad_fn.register_prehook(lambda _: running.append(autograd.running_node()))
    entry = getattr(*autograd.BACKWARD_ENTRY)
    monkeypatch.setattr(
        *autograd.BACKWARD_ENTRY, lambda *a, **k: calls.append(a[3]) or entry(*a, **k)
    )
    y.backward(retain_graph=True)
    assert (running, calls, autograd.running_node()) == ([y.grad_fn], [False], None)


def test_a_mode_can_be_taken_from_under_another():
    seen = []

    class Mode(dispatcher.ObservingMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args)

    x, lower, upper = torch.ones(1), Mode(), Mode()
    dispatcher.push_mode(lower)
    with upper:
        dispatcher.remove_mode(lower)
        dispatcher.remove_mode(lower)
        x.neg()
    x.neg()
    assert seen == [upper]


def test_out_arguments_are_told_from_other_written_ones():
    assert dispatcher.out_arguments(torch.ops.aten.add.out) == ["out"]
    assert dispatcher.out_arguments(torch.ops.aten.add_.Tensor) == []


def test_views_share_a_storage_id():
    tensor = torch.ones(4)
    assert memory.storage_id(tensor) == memory.storage_id(tensor[2:]) != 0
    assert memory.storage_id(tensor) != memory.storage_id(tensor.clone())
    assert memory.storage_id(tensor.to_sparse()) == 0


def test_operators_are_found_by_name():
    assert dispatcher.operator_named("aten.add.Tensor") is aten.add.Tensor
    for name in ("aten.add", "aten.nothing.default", "load_library", "__class__.__init__", ""):
        assert dispatcher.operator_named(name) is None


def test_one_modules_compiler_compiles_another_for_its_own_constants():
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    in_place = nn.ReLU()
    in_place.compile(backend=backend)
    assert compiler.compiler_of(nn.ReLU()) is None
    assert compiler.compiler_of(torch.compile(nn.ReLU(), backend=backend)) is not None
    with compiler.compiling_each_afresh():
        for step in range(1, 11):
            norm = nn.LayerNorm(2, eps=step / 16)
            compiler.set_compiler(norm, compiler.compiler_of(in_place))
            norm(torch.ones(2))
            assert str(step / 16) in graphs[-1]
    compiler.set_compiler(norm, None)
    assert not modules.is_compiled(norm)


def test_a_mode_can_be_put_beneath_the_others():
    seen = []

    class Mode(dispatcher.ObservingMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **(kwargs or {}))

    upper, lower = Mode(), Mode()
    with upper:
        dispatcher.push_mode_beneath(lower)
        torch.empty(1)
        dispatcher.remove_mode(lower)
    assert seen == [upper, lower]


def test_an_overload_knows_its_family():
    assert dispatcher.operator_family(aten.add.Tensor) is aten.add


def test_a_subclass_can_be_asked_plainly():
    class Secretive(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    tensor = torch.ones(3).as_subclass(Secretive)
    with dispatcher.plain_tensor_methods():
        assert tensor.shape == (3,)


def test_compiling_loads_the_compiler():
    torch.compile(abs, backend="eager")
    assert functions.is_compiler_loaded()


def test_a_function_mode_sees_attentions_projections_and_grouped_products():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            if function is nn.functional.multi_head_attention_forward:
                with self:
                    return functions.attention_seen_inside(*args, **kwargs)
            return function(*args, **kwargs or {})

    attention, x = nn.MultiheadAttention(8, 2), torch.ones(4, 8)
    with Noting():
        attention(x, x, x)  # Unbatched, so it projects three times on the way in.
        nn.functional.grouped_mm(x, torch.ones(2, 8, 8), offs=torch.tensor([1, 4]).int())
    assert seen.count(nn.functional.linear) == 4
    assert functions.GROUPED_MM in seen
