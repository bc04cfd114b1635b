"""Decides whether a kernel's NaN or Inf is an alarm, and which op is to blame.

One that may be harmless leaves a lead on its memory. Whatever carries the value carries the lead,
until the value is absorbed or does harm.
"""

from dataclasses import dataclass

import torch

from opscope.kernels.peaks import NAN, NEG_INF
from opscope.values.nan.events import RUNNING_STATISTICS, Event, Operand
from opscope.values.nan.ledger import Lead, Ledger
from opscope.values.nan.owners import Owners

# Masks are made of finfo.min, or of -1e9.
_MASK_MAGNITUDE = 1e9
_DATA = ("data", "")
_CAUSES = {"blank": "uninitialised", "received": "received"}


@dataclass
class AlarmError(Exception):
    event: Event
    cause: str = "computed"
    # The parameter, buffer or argument that it was already in.
    tensor: str | None = None
    # Where an input's NaN or Inf was first seen, and where the output's did harm.
    came_from: Event | None = None
    surfaced_in: Event | None = None


class Judge:
    """Call it inside `unobserved()`."""

    def __init__(self, ledger: Ledger, owners: Owners) -> None:
        self._ledger, self._owners = ledger, owners

    def lead_after(self, event: Event) -> Lead:
        """Explain a kernel's non-finite output, or raise AlarmError."""
        bad = [operand for operand in event.inputs if operand.is_read and operand.peak[1]]
        leads = {operand: self._lead_of(operand, event) for operand in bad}
        carried = [operand for operand in bad if leads[operand].kind != "constant"]
        if carried:
            worst = max(carried, key=lambda operand: _gravity(operand, leads[operand]))
            turned = bool(event.flags & NAN) and not any(o.peak[1] & NAN for o in bad)
            return self._carry(event, worst, leads[worst], turned)
        if bad or event.has_non_finite_scalar or event.op.kernel == "aten.lift_fresh":
            return self._spelled_out(event, bad)
        return self._computed(event)

    def check_result(self, operand: Operand, is_loss: bool) -> None:
        """Look at a model's output, or at the loss as its backward pass starts."""
        lead = self._ledger.lead(operand)
        if lead is None or lead.event is None or lead.kind == "scaled":
            return
        is_suspect = is_loss or (lead.kind in ("quiet", "written") and not lead.is_mask)
        if is_suspect and operand.peak[1]:
            raise self._blame(lead, None, None)

    def check_gradients(self) -> None:
        """What a backward pass made is no longer a step in a formula if it outlives the pass."""
        events = [lead.event for lead in self._ledger.leads() if lead.kind == "backward"]
        if any(events):
            raise AlarmError(min(filter(None, events), key=lambda event: event.moment))

    def _lead_of(self, operand: Operand, event: Event) -> Lead:
        lead, flags = self._ledger.lead(operand), operand.peak[1]
        if lead is None or (lead.is_mask and flags & NAN):
            self._owners.name([operand])
            is_data = not (event.in_model or event.node is not None or operand.values.requires_grad)
            owner = operand.owner or (_DATA if is_data else None)
            lead = Lead("found", event.without_values(), flags == NEG_INF, owner)
            self._ledger.note_unread(operand, lead)
        elif lead.kind == "found" and lead.owner == _DATA and event.in_model:
            self._owners.name([operand])
            lead.owner = operand.owner or lead.owner
        return lead

    def _spelled_out(self, event: Event, constants: list[Operand]) -> Lead:
        only_constants = all(o in constants or not o.is_read for o in event.inputs)
        is_new = event.kernel is not None and not event.kernel.writes
        if only_constants and is_new and _is_scalar(event):
            return Lead("constant")
        is_mask = event.flags == NEG_INF
        if not is_mask and _spoils_parameter(event):  # As a learning rate of NaN does.
            return self._computed(event)
        if not event.is_training:
            return Lead("found", event.without_values(), is_mask, _DATA)
        if is_mask:
            return Lead("written", event.without_values(), is_mask)
        if event.flags & NAN or event.node is not None:
            return self._computed(event)
        return Lead("written", self._kept(event))

    def _computed(self, event: Event, came_from: Event | None = None) -> Lead:
        if _is_scaled(event):
            return Lead("scaled", self._kept(event))
        if event.is_ignored:
            return Lead("ignored", self._kept(event))
        # The gradient of a norm, say, divides by zero and then masks the result.
        if event.node is not None:
            return Lead("backward", self._kept(event))
        if _is_in_formula(event):
            return Lead("formula", self._kept(event))
        if came_from is None and (event.flags == NEG_INF or _is_aside(event)):
            return Lead("quiet", self._kept(event), _is_aside(event) or _makes_mask(event))
        if not event.has_started:
            return Lead("early", self._kept(event))
        self._owners.name(event.inputs)
        raise AlarmError(event, came_from=came_from)

    def _carry(self, event: Event, operand: Operand, lead: Lead, turned: bool) -> Lead:
        if lead.event is None:  # It is first seen here, and may yet be blamed on this op.
            kept = self._kept(event) if event.is_training else event.without_values()
            lead = Lead(lead.kind, kept)
        if lead.is_mask:
            if not turned and not _is_loss(event):
                return lead
            takes_masks = any(word in event.type_name for word in ("softmax", "attention", "loss"))
            is_formula = event.node is not None or _is_in_formula(event)
            if takes_masks or lead.kind == "written" or is_formula:
                return self._computed(event, came_from=lead.event)
        elif not _does_harm(event, lead, turned):
            return lead
        if _is_scaled(event):
            return Lead("scaled", self._kept(event))
        if not event.has_started:
            return lead
        raise self._blame(lead, event, operand)

    def _blame(self, lead: Lead, event: Event | None, operand: Operand | None) -> AlarmError:
        assert lead.event is not None
        # Only a model's input or a label is data, not what the program filled in on the way.
        is_filled_in = event is None and lead.event.has_non_finite_scalar
        if lead.kind != "found" or is_filled_in:
            later = event if event and event.moment != lead.event.moment else None
            return AlarmError(lead.event, _CAUSES.get(lead.kind, "computed"), surfaced_in=later)
        event = event or lead.event
        self._owners.name(event.inputs)
        cause, tensor = (operand and operand.owner) or lead.owner or ("unseen", "")
        earlier = lead.event if lead.event.moment != event.moment else None
        return AlarmError(event, cause, tensor or None, came_from=earlier)

    def _kept(self, event: Event) -> Event:
        self._owners.name(event.inputs)
        return event.with_copies()


def _gravity(operand: Operand, lead: Lead) -> tuple[bool, bool, bool]:
    return not lead.is_mask, lead.kind != "blank", bool(operand.peak[1] & NAN)


def _does_harm(event: Event, lead: Lead, turned: bool) -> bool:
    if _is_loss(event) or _spoils_parameter(event):
        return True
    match lead.kind:
        case "backward":
            return lead.event is None or event.node != lead.event.node
        case "formula":
            return not _is_in_formula(event)
        case "scaled" | "received":
            return event.in_model and event.node is None
        case "found" | "early":
            return event.is_training
        case "quiet":
            return turned or _is_scalar(event)
        case "written":
            return turned
    return False


def _spoils_parameter(event: Event) -> bool:
    return any(output.is_parameter and output.peak[1] for output in event.outputs)


def _is_in_formula(event: Event) -> bool:
    return (event.torch_source or "").startswith("torch/distributions/kl.py:")


def _is_loss(event: Event) -> bool:
    return "loss" in event.type_name and event.kernel is not None and _is_scalar(event)


def _is_scalar(event: Event) -> bool:
    return not event.outputs[0].values.dim()


def _is_scaled(event: Event) -> bool:
    # A scaler that has backed off to below 1 is not fighting an overflow of its own making.
    return event.scaler is not None and event.scaler.get_scale() >= 1


def _is_aside(event: Event) -> bool:
    """Say whether only what a kernel keeps for its backward is affected, as a logsumexp is."""
    if event.op.kernel == "aten._ctc_loss":  # `zero_infinity` is applied after it.
        return True
    if any(output.key in RUNNING_STATISTICS and output.peak[1] for output in event.outputs):
        return False
    first = event.outputs[0]
    is_tuple = event.kernel is not None and not event.kernel.writes and first.index == 0
    return is_tuple and not first.peak[1]


def _makes_mask(event: Event) -> bool:
    if event.type_name.startswith("aten.log"):
        sizes = event.inputs[0].values.float().abs()
        return bool(((sizes == 0) | (sizes == 1)).all())
    huge = min(_MASK_MAGNITUDE, 0.9 * torch.finfo(event.outputs[0].values.dtype).max)
    return any(abs(size) >= huge for size in (*event.numbers, *(o.peak[0] for o in event.inputs)))
