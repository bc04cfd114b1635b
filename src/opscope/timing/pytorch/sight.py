"""What a profile can see of this process's threads and memory, and how many threads it uses."""

import os
from collections.abc import Callable

import torch

from opscope.kernels import tape as native


class Sight:
    def __init__(self, notice: Callable[[str], None], threads: int | None) -> None:
        self._notice, self._threads = notice, threads
        self._process = os.getpid()
        self._is_allowed = native.hooks_allowed()
        self._is_attached = self._has_begun = False
        self._threads_before: int | None = None
        self.backend, self.sees_memory = "unseen", False

    def attach(self) -> None:
        if self._threads is not None:
            self._threads_before = torch.get_num_threads()
            torch.set_num_threads(self._threads)
        if self._is_allowed:
            native.attach_hooks()
            self._is_attached = True
            found = native.hooked()
            if found.openmp and torch.backends.openmp.is_available():
                self.backend = "cpu"
            self.sees_memory = bool(found.allocator)

    def detach(self) -> None:
        if self._is_attached:
            self._is_attached = False
            native.detach_hooks()
        before, self._threads_before = self._threads_before, None
        if before is not None:
            torch.set_num_threads(before)

    def refresh(self) -> None:
        if self._is_attached:
            native.refresh_hooks()

    def begin_round(self) -> None:
        self.refresh()
        # OpenMP's threads do not survive a fork, so a child keeps the count that it has chosen.
        is_first = os.getpid() == self._process
        if is_first and self._threads and self._threads != torch.get_num_threads():
            torch.set_num_threads(self._threads)
            self._notice(f"the program set its own thread count; {self._threads} is used instead")
        # Not before, since most processes of a program never run a model.
        if not self._has_begun:
            self._has_begun = True
            self._say_what_is_missing()

    def _say_what_is_missing(self) -> None:
        if self.backend == "unseen":
            reason = "that needs Linux and a torch that calls GNU OpenMP"
            self._notice(
                f"threads cannot be seen ({reason if self._is_allowed else 'OPSCOPE_HOOKS is off'})"
                ", so each op has its time but no split into work, wake-up and waiting"
            )
        elif native.hooked().other_openmp:
            self._notice(
                "a library here calls Intel's or LLVM's OpenMP, whose threads cannot be seen; "
                "any work that it does in parallel is shown as serial"
            )
        if not self.sees_memory:
            self._notice("torch's CPU allocator cannot be seen, so ops on the CPU have no memory")
