"""Knows when gradients are scaled on purpose, from `GradScaler.scale` to its `update`."""

from typing import Any

from torch.amp.grad_scaler import GradScaler

from opscope.ops.patch import Function, Patch


class Scaling:
    def __init__(self) -> None:
        self._scaler: GradScaler | None = None
        self._is_multiplying = False
        self._patches: list[Patch] = []

    def attach(self) -> None:
        self._patches = [
            Patch(GradScaler, "scale", self._wrap_scale),
            Patch(GradScaler, "update", self._wrap_update),
        ]

    def detach(self) -> None:
        while self._patches:
            self._patches.pop().remove()

    def scaler_of_kernel(self, is_backward: bool) -> GradScaler | None:
        return self._scaler if is_backward or self._is_multiplying else None

    def _wrap_scale(self, inner: Function) -> Function:
        def scale(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            if not scaler.is_enabled():
                return inner(scaler, *args, **kwargs)
            self._scaler, self._is_multiplying = scaler, True
            try:
                return inner(scaler, *args, **kwargs)
            finally:
                self._is_multiplying = False

        return scale

    def _wrap_update(self, inner: Function) -> Function:
        def update(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            if scaler is self._scaler:
                self._scaler = None
            return inner(scaler, *args, **kwargs)

        return update
