"""Reads back the harm of a recipe. This file does not need torch."""

from pathlib import Path

from opscope.api.running.options import Options
from opscope.errors import InputError
from opscope.precision.harm.findings import Harm
from opscope.precision.recipes import Recipe
from opscope.precision.request import Request
from opscope.report.harms import Harms
from opscope.store.folder import SUGGESTED_RULES
from opscope.store.run import RunFolder


def recipe_to_try(options: Options) -> Recipe:
    _, recipe = Request(recipe=options.recipe).read()
    if recipe is None:
        raise InputError('the recipe "none" does no harm; give another, as fp8')
    return recipe


def read_harms(folder: Path, title: str) -> Harms:
    """Each rank ranks for its own batch; the first speaks for all."""
    store = RunFolder(folder)
    rank = next((r for r in store.ranks() if "harm" in store.rank_record(r)), None)
    if rank is None:
        raise InputError(f"{folder}: nothing was ranked, as no model ran in the step asked for")
    rows = (row for batch in store.batches("harms", rank) for row in batch.to_pylist())
    gemms, totals = [Harm(**row) for row in rows], store.rank_record(rank)["harm"]
    return Harms(title, folder, folder / SUGGESTED_RULES, gemms=gemms, **totals)
