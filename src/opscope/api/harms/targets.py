"""`opscope inspect --recipe`, on a command's TARGET."""

from pathlib import Path

from opscope.api.harms.stored import read_harms, recipe_to_try
from opscope.api.running.ending import raise_refusal
from opscope.api.running.options import Options
from opscope.api.running.programs import Program
from opscope.api.running.targets import Target, record
from opscope.errors import InputError
from opscope.messages import say
from opscope.report.harms import Harms
from opscope.store.folder import check_free
from opscope.store.launch import current_launch


def harms_of_target(
    target: Target, out: Path | None, options: Options, force: bool
) -> tuple[Harms | None, int]:
    """Return the exit code too. There are no harms if the program failed, or on a later rank."""
    recipe_to_try(options)
    if isinstance(target, Program):
        recorded = record(target, out, options, force)
        raise_refusal(recorded.folder)
        if recorded.exit_code or current_launch().rank:
            return None, recorded.exit_code
        return read_harms(recorded.folder, recorded.title), 0

    given = {"--root": options.root, "--at-step": options.at_step, "--generate": target.generate}
    for option, value in given.items():
        if value:
            raise InputError(f"{option} cannot be used with --model and --recipe; leave it out")
    check_free(out, force)

    from opscope.api.harms.harming import harms_of_call
    from opscope.api.running.tuned_models import load

    loaded = load(target)
    batch = loaded.batches[0]
    if len(loaded.batches) > 1:
        say(f"the recipe is tried on the first of {len(loaded.batches)} batches")
    loaded.run(batch)  # It explains what is wrong with the input, if anything is.
    title = f"{target.name} on {loaded.description}"
    return harms_of_call(loaded.model, ((), batch), out, options, force, title), 0
