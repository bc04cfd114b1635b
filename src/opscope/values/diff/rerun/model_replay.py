"""Reruns a live reference model under a guide."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from torch import nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel

from opscope.inputs.calling import state_kept
from opscope.ops.observer import Observer
from opscope.ops.roots import Roots
from opscope.ops.round import Round
from opscope.ops.tracker import Tracker
from opscope.ops.tree import parameters_in
from opscope.torch_private.dispatcher import pop_mode, push_mode
from opscope.torch_private.memory import storage_id
from opscope.values.diff.pairs import Match
from opscope.values.diff.rerun.guide import Guide
from opscope.values.diff.rerun.lending import candidates_weights
from opscope.values.diff.rerun.noise import Noise
from opscope.values.diff.rerun.steering import Steering
from opscope.values.diff.rerun.stored_calls import StoredCalls
from opscope.values.diff.rerun.swapping import Swapper
from opscope.values.diff.side import Side


class ModelReplay:
    """`drive` makes the reference's calls again. Without it, they are rebuilt from the run."""

    def __init__(self, model: nn.Module, drive: Callable[[], object] | None = None) -> None:
        self._model, self._drive = model, drive
        self.takes_all_rounds = drive is not None

    def rerun(self, guide: Guide, reference: Side, candidate: Side) -> None:
        roots = Roots(self._model)
        parameters = {
            f"{unit.path}.{name}".lstrip("."): parameter
            for unit in roots.units()
            for name, parameter in parameters_in(unit)
        }
        weights = set(map(storage_id, parameters.values()))
        rerun = _Rerun(
            guide, Noise(guide.sample or 0, lambda tensor: storage_id(tensor) in weights)
        )
        lending = candidates_weights(roots.units(), guide.matches, candidate, guide.sample)
        with state_kept(self._model), lending as lent, rerun.prepared():
            weights.update(map(storage_id, lent))
            if self._drive is not None:
                with rerun.steering(roots, {m.reference.number: m for m in guide.matches}):
                    self._drive()
                return
            calls = StoredCalls(roots.units(), parameters, reference, candidate)
            for match in guide.matches:
                # Each has a tracker of its own, since a round with no call of the root has no end.
                with calls.weights_of(match), rerun.steering(Roots(self._model), {0: match}):
                    calls.repeat(match)


class _Rerun:
    def __init__(self, guide: Guide, noise: Noise) -> None:
        self._guide, self._noise, self._swapper = guide, noise, Swapper()
        self._matches: Mapping[int, Match] = {}
        noise.spares_weights = guide.is_llama_cpp

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self._swapper.undo)
            if self._guide.sample is not None:
                stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
                if self._guide.spells_out_attention:
                    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                push_mode(self._noise)
                stack.callback(pop_mode)
            yield

    @contextlib.contextmanager
    def steering(self, roots: Roots, matches: Mapping[int, Match]) -> Iterator[None]:
        """`matches` are by the number that the tracker will give their rounds."""
        self._matches = matches
        tracker = Tracker(roots, [self])
        tracker.attach()
        try:
            yield
        finally:
            tracker.detach()
            self._noise.precision = None

    def observe(self, round: Round) -> Observer | None:
        self._noise.precision = None
        match = self._matches.get(round.number)
        return Steering(match, self._guide, self._noise, self._swapper) if match else None

    def wants_new_round(self) -> bool:
        return False

    def notice(self, text: str) -> None:
        """The recording has said the same."""
