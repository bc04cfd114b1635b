"""Names what broke when torch changes something that torch_private/eager.py leans on."""

import copy

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from opscope.torch_private.dispatcher import ObservingMode, pop_mode, push_mode
from opscope.torch_private.eager import adopt_children, forward_hooks_of, members_of, runs_plainly


def test_runs_plainly(any_cpu):
    answers = []

    def ask(x):
        answers.append(runs_plainly())
        return x + 1

    torch.vmap(ask)(torch.ones(2))
    for context in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with context:
            ask(1)
    assert answers == [False] * 3
    push_mode(ObservingMode())
    ask(1)
    pop_mode()
    ask(1)
    assert answers[3:] == [True] * 2


def test_the_tables_of_hooks_and_members_are_live(any_cpu):
    module = nn.Sequential()
    own, shared, members = forward_hooks_of(module), forward_hooks_of(None), members_of(module)
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    with nn.modules.module.register_module_forward_hook(print):
        assert [len(table) for table in (*own, *shared)] == [1, 1, 0, 1]
    module.a, module.b, module.c, module.d = (
        1,
        nn.ReLU(),
        nn.Parameter(torch.ones(1)),
        nn.Buffer(torch.ones(1)),
    )
    assert all(name in table for name, table in zip("abcd", members, strict=True))


def test_a_copy_can_have_children_of_its_own(any_cpu):
    module = nn.Sequential(nn.ReLU())
    other = copy.copy(module)
    adopt_children(other, {"0": nn.Identity()})
    assert [each(-torch.ones(())).item() for each in (module, other)] == [0, -1]
