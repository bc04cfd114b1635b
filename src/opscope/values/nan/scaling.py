"""Knows when gradients are scaled on purpose, from `GradScaler.scale` to its `update`."""

from typing import Any

from torch.amp.grad_scaler import GradScaler

from opscope.ops.patch import Function, Patch


class Scaling:
    def __init__(self) -> None:
        self._scaler: GradScaler | None = None
        self._is_multiplying = False
        self._patches: list[Patch] = []
        self._covered: set[type] = set()

    def attach(self) -> None:
        self._patches.append(Patch(GradScaler, "__init__", self._wrap_init))
        self._cover(GradScaler)

    def detach(self) -> None:
        while self._patches:
            self._patches.pop().remove()
        self._covered.clear()

    def scaler_of_kernel(self, is_backward: bool) -> GradScaler | None:
        return self._scaler if is_backward or self._is_multiplying else None

    def _cover(self, kind: type[GradScaler]) -> None:
        """Patch subclasses too: FSDP's ShardedGradScaler never calls the methods it overrides."""
        if kind not in self._covered:
            self._covered.add(kind)
            wraps = {"scale": self._wrap_scale, "update": self._wrap_update}
            self._patches += [Patch(kind, n, wrap) for n, wrap in wraps.items() if n in vars(kind)]
        for subclass in kind.__subclasses__():
            self._cover(subclass)

    def _wrap_init(self, inner: Function) -> Function:
        def init(*args: Any, **kwargs: Any) -> None:
            if self._patches:  # Its class may have been imported since we attached.
                self._cover(GradScaler)
            inner(*args, **kwargs)

        return init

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
