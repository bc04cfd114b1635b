"""torch.distributed's private parts. tests/comm/test_c10d.py names any that breaks."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from opscope.torch_private.compiler import is_capturing_graph, never_compile
from opscope.torch_private.dispatcher import Operator

_C: Any = torch._C
_c10d: Any = dist.distributed_c10d
_BELOW = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)

# Given a function that runs the operator, and the operator's arguments.
Interceptor = Callable[..., Any]


class Interception:
    """Hears chosen operators in every thread, whether Python, C++ or compiled code calls them.

    It takes their BackendSelect slot, which every call passes and they leave empty. Unlike a
    dispatch mode, that costs other operators nothing, and cannot change how they compute.
    """

    def __init__(self) -> None:
        self._library = torch.library.Library("c10d", "IMPL")
        self._functional = torch.library.Library("_c10d_functional", "IMPL")

    def add(self, operator: Operator, interceptor: Interceptor, only_fake: bool = False) -> None:
        """Tensors without values are heard on a fake world. Elsewhere a compiler is tracing."""

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            def run(*args: Any) -> Any:
                return operator.redispatch(keys & _BELOW, *args, **kwargs)

            if keys.has(_C.DispatchKey.Meta):
                is_heard = is_fake_world() and not is_capturing_graph()
            else:
                is_heard = not only_fake
            return interceptor(run, *args) if is_heard else run(*args)

        never_compile(kernel, nor_callees=True)
        library = self._library if operator.namespace == "c10d" else self._functional
        library.impl(operator, kernel, "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        self._library._destroy()
        self._functional._destroy()


def collective_operators() -> dict[str, Operator]:
    """Return, by name, the operators through which every process group sends anything."""
    return _operators_in("c10d")


def functional_operators() -> dict[str, Operator]:
    """These call the above, unless their tensors are fake."""
    return _operators_in("_c10d_functional")


def _operators_in(namespace: str) -> dict[str, Operator]:
    names = (name.partition("::") for name in _C._dispatch_get_all_op_names())
    ours = [name for space, _, name in names if space == namespace and "." not in name]
    return {name: getattr(getattr(torch.ops, namespace), name).default for name in ours}


def wait_operator() -> Operator:
    """Return the operator that waits for a functional collective's result."""
    return torch.ops._c10d_functional.wait_tensor.default


def in_place_twin(operator: Operator) -> Operator | None:
    """Return the in-place form of a functional collective that starts by copying its input."""
    space, _, name = operator.name().partition("::")
    is_copying = space == "_c10d_functional" and name.startswith(("all_reduce", "broadcast"))
    if not is_copying or name.endswith("_"):
        return None
    return getattr(torch.ops._c10d_functional, f"{name}_").default


def group_in(given: Any) -> dist.ProcessGroup:
    """Return the group that an operator's argument holds, is, or names."""
    if isinstance(given, str):
        given = _c10d._resolve_process_group(given)
    group: dist.ProcessGroup
    group = given if isinstance(given, dist.ProcessGroup) else dist.ProcessGroup.unbox(given)
    return group


def is_fake_world() -> bool:
    return dist.is_initialized() and dist.get_backend() == "fake"


def work_in(result: Any) -> dist.Work | None:
    """Return an operator's handle. NCCL gives none for a call that is blocking, or in a batch."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def finished_work(result: list[torch.Tensor]) -> Any:
    """Return what an operator returns as its handle, for work that is done."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def members_of(group: dist.ProcessGroup) -> list[int]:
    """List world ranks, in the group's order. A group that was made by hand knows only its own."""
    return list(_c10d._world.pg_group_ranks.get(group) or range(group.size()))


def sender_of(work: dist.Work) -> int:
    """Return, within its group, who answered a receive that anyone could have."""
    sender: int = work._source_rank()
    return sender


def sent_elements(tensor: torch.Tensor) -> int:
    return (tensor._values() if tensor.is_sparse else tensor).numel()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Have it called after the last gradient, and before the callbacks that are queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def module_being_sharded(frames: Iterable[FrameType]) -> nn.Module | None:
    """Return the module whose parameters or gradients FSDP is moving, in this call stack."""
    for frame in frames:
        if frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
            modules = getattr(frame.f_locals.get("self"), "modules", None)
            if modules:
                module: nn.Module = modules[0]
                return module
    return None


def register_fake_backend() -> str:
    """Return the name of the backend whose groups have any size, and talk to nobody."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    return "fake"


# Where every process group is given its backend.
GROUP_FACTORY = (_c10d, "_new_process_group_helper")
# Where `init_process_group` meets the other ranks.
RENDEZVOUS = (_c10d, "rendezvous")


def spin_gpu(cycles: int) -> None:
    """Keep the current stream busy, without holding up the host."""
    torch.cuda._sleep(cycles)
