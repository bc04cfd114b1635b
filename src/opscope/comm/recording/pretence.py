"""One process as one rank of a world of any size, whose other ranks are pretended."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from opscope.comm.recording.calls import Call
from opscope.comm.recording.hollow import HollowMode, is_large
from opscope.ops.op import Args
from opscope.ops.patch import Function, Patch
from opscope.torch_private.dispatcher import push_mode_beneath, remove_mode
from opscope.torch_private.distributed import (
    GROUP_FACTORY,
    RENDEZVOUS,
    finished_work,
    register_fake_backend,
)


@contextlib.contextmanager
def pretended_world(rank: int, world_size: int) -> Iterator[None]:
    """Within it, whatever backend and address a program asks for, it meets no other process."""
    backend = register_fake_backend()

    def meet_nobody(_: Function) -> Function:
        def rendezvous(url: str, own: int = -1, size: int = -1, **_: Any) -> Iterator[Any]:
            store = dist.HashStore()  # type: ignore[attr-defined]
            yield store, rank if own < 0 else own, world_size if size < 0 else size

        return rendezvous

    def with_fake_backend(inner: Function) -> Function:
        signature = inspect.signature(inner)

        def make_group(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.arguments.update(backend=dist.Backend(backend), backend_options=None)
            return inner(*bound.args, **bound.kwargs)

        return make_group

    with contextlib.ExitStack() as undo:
        undo.callback(Patch(*RENDEZVOUS, meet_nobody).remove)
        undo.callback(Patch(*GROUP_FACTORY, with_fake_backend).remove)
        yield


@contextlib.contextmanager
def hollow_tensors() -> Iterator[None]:
    mode = HollowMode()
    push_mode_beneath(mode)
    try:
        yield
    finally:
        remove_mode(mode)


def pretend(call: Call, run: Function, args: Args) -> Any:
    """Launch a call as if every other rank had sent what this one does."""
    # The fake backend would fill large results, and so give them memory.
    if not any(map(is_large, call.outputs)):
        run(*args)
    # Nor does it hand the result to the future, where DDP looks for it.
    work = finished_work(call.outputs)
    return (None, work, (args[0], work))[call.results]
