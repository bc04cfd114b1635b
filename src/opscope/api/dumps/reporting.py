"""The report's section for a run that holds values, ours or another tool's."""

from opscope.report.page.cards import Section
from opscope.report.sections.nans import nan_cards, nan_remarks
from opscope.report.sections.origin import notices_of, origin_facts
from opscope.report.sections.values import value_cards, value_remarks
from opscope.report.text import short_path
from opscope.store.run import RunFolder
from opscope.values.digest import digest_of
from opscope.values.nan.outcome import Outcome, outcome_of
from opscope.values.nan.peaks import layer_peaks


def section_of_values(store: RunFolder) -> Section:
    if (outcome := outcome_of(store)) is not None:
        return _section_of_watch(store, outcome)
    digest, run = digest_of(store), short_path(store.folder)
    return Section(
        kind="dump",
        title=run,
        remarks=value_remarks(digest, run),
        facts=_facts(store, Tensors=digest.tensors, Rounds=digest.rounds),
        cards=value_cards(digest),
        notices=notices_of(store),
    )


def _section_of_watch(store: RunFolder, outcome: Outcome) -> Section:
    run = short_path(store.folder)
    rank = outcome.origin.rank if outcome.origin else store.ranks()[0]
    return Section(
        kind="NaN watch",
        title=run,
        remarks=nan_remarks(outcome, run),
        facts=_facts(store, Rounds=outcome.rounds),
        cards=nan_cards(outcome, layer_peaks(store, rank)),
        notices=outcome.notices,
    )


def _facts(store: RunFolder, **counts: int) -> list[tuple[str, str]]:
    model, source = store.manifest["model"], store.manifest.get("source_format", "")
    facts = {
        "Model": model[0]["type"] if model and not source else "",
        "Format": source,
        **{label: f"{count:,}" for label, count in counts.items()},
        "Ranks": f"{len(store.ranks()):,}" if len(store.ranks()) > 1 else "",
    }
    return [*(fact for fact in facts.items() if fact[1]), *origin_facts(store.manifest)]
