"""What we rely on in torch.distributed's private parts, so that a new torch names what broke."""

import inspect
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from models import TOKENS, toy
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from opscope.api.running.options import Options
from opscope.api.workloads.session import WorkloadSession
from opscope.comm.recording.calls import signature_of
from opscope.comm.recording.journal import read_journals
from opscope.comm.recording.pretence import hollow_tensors, pretended_world
from opscope.ops.roots import Roots
from opscope.torch_private import distributed as private


@pytest.fixture
def heard():
    """Be rank 1 of 4, and list the operator, arguments, result and stack of each call."""
    calls, interception = [], private.Interception()
    for name, operator in private.collective_operators().items():

        def hear(run, *args, name=name):
            frames = [frame.frame for frame in inspect.stack(0)]
            calls.append((name, args, run(*args), private.module_being_sharded(frames)))
            return calls[-1][2]

        interception.add(operator, hear)
    with pretended_world(1, 4):
        dist.init_process_group("gloo")
        yield calls
        dist.destroy_process_group()
    interception.remove()


def test_every_operator_that_takes_a_group_is_understood():
    for name, operator in private.collective_operators().items():
        takes_group = "ProcessGroup" in str(operator._schema)
        assert (signature_of(name, operator) is not None) == takes_group, name


def test_an_intercepted_call_has_the_callers_group_and_handle(heard):
    group = dist.new_group([1, 3])
    work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
    ((name, args, result, _),) = heard
    assert name == "allreduce_"
    assert private.members_of(private.group_in(args[1])) == [1, 3]
    assert private.work_in(result) is work


def test_nothing_is_left_in_the_dispatcher():
    interception, operator = private.Interception(), private.wait_operator()
    interception.add(operator, lambda run, tensor: tensor + 1)
    assert operator(torch.zeros(1)) == 1
    interception.remove()
    assert operator(torch.zeros(1)) == 0


def test_fsdp_says_which_module_it_gathers(heard):
    model = toy()
    fully_shard(model.blocks[1], mesh=init_device_mesh("cpu", (4,)))
    model(TOKENS)
    assert [module for *_, module in heard] == [model.blocks[1]]


def test_a_programs_own_fake_tensors_and_fake_world_are_recorded(out):
    session = WorkloadSession(Roots(), out, Options(kind="workload"))
    with pretended_world(0, 4096):
        dist.init_process_group()
        session.start()
        try:
            with FakeTensorMode():
                dist.all_reduce(torch.empty(1 << 40, dtype=torch.uint8))
                functional.all_gather_single(torch.empty(5), 0, dist.group.WORLD).sum()
        finally:
            session.stop()
            dist.destroy_process_group()
    entries = read_journals(out)[0].entries
    assert [(e.op, e.bytes) for e in entries] == [("all_reduce", 1 << 40), ("all_gather", 81920)]


def test_finished_work_holds_its_result():
    tensor = torch.ones(2)
    assert private.work_in(private.finished_work([tensor])).get_future().value()[0] is tensor


def test_a_callback_runs_after_the_last_gradient():
    weight, seen = torch.ones(1, requires_grad=True), []
    doubled = weight * 2
    doubled.register_hook(lambda _: private.at_end_of_backward(lambda: seen.append(weight.grad)))
    doubled.backward()
    assert seen == [2]


def test_what_only_other_launches_reach_is_still_there():
    assert hasattr(dist.Work, "_source_rank")
    assert callable(torch.cuda._sleep)
    operators = private.functional_operators()
    assert private.in_place_twin(operators["all_reduce"]) is operators["all_reduce_"]
    assert private.sent_elements(torch.eye(3).to_sparse()) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="other systems back all that is allocated")
def test_hollow_tensors_have_shapes_and_gradients_but_need_no_memory():
    with hollow_tensors():
        layer = torch.nn.Linear(1 << 18, 1 << 18, bias=False)  # 275 GB
        loss = layer(torch.ones(4, 1 << 18)).sum()
        loss.backward()
        assert layer.weight.grad.shape == (1 << 18, 1 << 18)
        assert loss.item() == 0
        assert torch.arange(5).sum().item() == 10
