"""What the call stack says about a collective: who asked for it, and what for."""

from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from opscope.comm.recording.naming import SHARDING
from opscope.ops.source import caller_frames, is_library
from opscope.torch_private.autograd import BACKWARD_ENTRY, running_node

# Libraries that say nothing about their groups. The innermost on the stack decides.
_PURPOSES = (
    ("/torch/distributed/tensor/experimental/_context_parallel/", "cp"),
    ("/torch/distributed/tensor/", SHARDING),
    ("/torch/distributed/fsdp/", "dp"),
    ("/torch/distributed/algorithms/", "dp"),
    ("/torch/distributed/optim/", "dp"),
    ("/torch/nn/parallel/", "dp"),
    ("/torch/distributed/pipelining/", "pp"),
    ("/deepspeed/runtime/pipe/p2p", "pp"),
    ("/deepspeed/moe/", "ep"),
    ("/deepspeed/sequence/", "cp"),
    ("/deepspeed/module_inject/", "tp"),
    ("/deepspeed/runtime/", "dp"),
)
# The last four are DDP's, and wait in C++.
_BLOCKING = (
    "distributed_c10d.py:send",
    "distributed_c10d.py:recv",
    "utils.py:_verify_param_shape_across_processes",
    "utils.py:_sync_params_and_buffers",
    "distributed.py:_distributed_broadcast_coalesced",
    "distributed.py:_pre_forward",
)
_GO_BETWEENS = ("/deepspeed/", "/contextlib.py", "/typing_extensions.py")
_MODULE_CALL = str(Path("torch", "nn", "modules", "module.py"))


@dataclass(frozen=True)
class Caller:
    # The library's frames, innermost first, up to the module call or the user's line.
    frames: list[FrameType]
    # `file:line` of the nearest code that is not such a library's.
    source: str | None

    @property
    def blocks(self) -> bool:
        """Say whether the caller waits at once, although it asks c10d for an async call."""
        places = (f"{frame.f_code.co_filename}:{frame.f_code.co_name}" for frame in self.frames)
        return any(place.endswith(_BLOCKING) for place in places)

    def purpose_of(self, group: dist.ProcessGroup) -> str | None:
        for frame in self.frames:
            for folder, purpose in _PURPOSES:
                if folder in frame.f_code.co_filename:
                    return (purpose == SHARDING and self._mesh_dimension(group)) or purpose
        # A hook on a parameter's gradient, as DDP's reducer is.
        return "dp" if hasattr(running_node(), "variable") else None

    def _mesh_dimension(self, group: dist.ProcessGroup) -> str | None:
        values = (value for frame in self.frames for value in frame.f_locals.values())
        mesh = next((value for value in values if isinstance(value, DeviceMesh)), None)
        names = (mesh and mesh.mesh_dim_names) or ()
        return next((name for name in names if mesh and mesh.get_group(name) is group), None)


def find_caller() -> Caller:
    frames: list[FrameType] = []
    is_near = True
    for frame in caller_frames():
        file = frame.f_code.co_filename
        if not is_library(frame) and not any(part in file for part in _GO_BETWEENS):
            return Caller(frames, f"{file}:{frame.f_lineno}")
        # Whatever called the module, or started the backward pass, is not the one who asks.
        is_near &= not file.endswith(_MODULE_CALL) and frame.f_code.co_name != BACKWARD_ENTRY[1]
        if is_near:
            frames.append(frame)
    return Caller(frames, None)
