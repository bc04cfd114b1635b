"""`opscope inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.api.running.options import Options
from opscope.api.running.programs import Program
from opscope.cli import target
from opscope.cli.answer import Answer, Force, Json, answering
from opscope.cli.options import Depth, Limit, repeated
from opscope.errors import InputError
from opscope.inputs.model_request import ModelRequest
from opscope.store.launch import current_launch

_TYPED = "opscope.layout_flags"
app = typer.Typer(add_completion=False, rich_markup_mode=None)


class _Command(target.TargetCommand):
    """Takes the flags of a layout out before typer sees the rest, as `opscope comm` does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from opscope.cli.comm.flags import takes_value
        from opscope.comm.flags import flag_named

        options = [p for p in self.get_params(ctx) if p.param_type_name == "option"]
        has_value = {name: not getattr(o, "is_flag", False) for o in options for name in o.opts}
        typed: list[tuple[str, str | None]] = []
        rest, words = list[str](), list(args)
        while words and words[0] != "--" and not target.starts_program(words[0]):
            word = words.pop(0)
            name, equals, value = word.partition("=")
            if name.startswith("--") and name not in has_value and flag_named(name):
                if not equals and words and takes_value(name, words[0]):
                    equals, value = "=", words.pop(0)
                typed.append((name, value if equals else None))
            else:
                rest += [word, words.pop(0)] if words and has_value.get(word) else [word]
        ctx.meta[_TYPED] = typed
        return super().parse_args(ctx, rest + words)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from opscope.api.inspections.layouts import LAYOUT_FLAGS

        with formatter.section("A layout, for the bytes that each layer sends (with _ or -)"):
            formatter.write_dl([(flag.usage, flag.help) for flag in LAYOUT_FLAGS])


@app.command(cls=_Command)
def inspect(
    context: typer.Context,
    words: target.Words = None,
    only: Annotated[list[str] | None, repeated("NAME", "Show just these layers, opened.")] = None,
    depth: Depth = None,
    limit: Limit = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Instead, rank the GEMMs by this recipe's harm, and write rules."
        ),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(metavar="N", help="With --recipe: keep N GEMMs in high precision.")
    ] = None,
    at_step: Annotated[
        int | None, typer.Option(metavar="N", help="With --recipe: train until step N first.")
    ] = None,
    model: target.Model = None,
    data: target.Data = None,
    max_rows: target.MaxRows = None,
    dtype: target.Dtype = None,
    device: target.Device = None,
    generate: target.Generate = None,
    trust_remote_code: target.Trust = False,
    root: target.Root = None,
    out: target.Out = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Show each layer's values, time, error in INT8 and FP8, and traffic, with findings.

    TARGET is a Hugging Face name or folder, script.py ARGS, or -m MODULE ARGS.
    """
    from opscope.api.inspections.layouts import read_layout
    from opscope.api.inspections.views import parse_depth, view_of
    from opscope.ops.selector import parse_selectors

    with answering(as_json) as answer:
        chosen = target.parse_target(
            words,
            model,
            data=data,
            max_rows=max_rows,
            dtype=dtype,
            device=device,
            generate=generate,
            trust_remote_code=trust_remote_code,
        )
        rerun = [*(["--root", root] if root else []), *target.target_words(chosen)]
        typed = context.meta[_TYPED]
        if recipe is not None:
            of_table = {"--only": only, "--depth": depth, "--limit": limit} | dict.fromkeys(
                dict(typed), True
            )
            _refuse(of_table, "cannot be used with --recipe; leave out one of the two")
            options = Options(
                kind="harm", recipe=recipe, keep=keep, at_step=at_step or 0, root=root
            )
            _rank(answer, chosen, out, options, force, rerun)
        _refuse(
            {"--keep": keep, "--at-step": at_step}, "is for --recipe; give one, or leave it out"
        )
        selectors, level = parse_selectors(only or ()), parse_depth(depth)
        options = Options(kind="inspect", root=root, layout=tuple(read_layout(typed).items()))

        from opscope.api.inspections.finishing import finish
        from opscope.api.inspections.stored import Origin
        from opscope.api.inspections.targets import record_inspection

        recorded = record_inspection(chosen, out, options, force)
        answer.leave_to_rank_0(recorded.exit_code)
        inspection = finish(
            recorded.folder, Origin(recorded.title, rerun, current_launch().world_size)
        )
        answer.give(*view_of(inspection, selectors, level, limit), recorded.exit_code)


def _refuse(given: dict[str, Any], why: str) -> None:
    for option, value in given.items():
        if value is not None:
            raise InputError(f"{option} {why}")


def _rank(
    answer: Answer,
    chosen: Program | ModelRequest,
    out: Path | None,
    options: Options,
    force: bool,
    rerun: list[str],
) -> None:
    from opscope.api.harms.targets import harms_of_target
    from opscope.report.text import next_command, short_path

    harms, code = harms_of_target(chosen, out, options, force)
    answer.leave_to_rank_0(code)
    if harms is None:
        problem = "nothing was ranked, as the program failed"
        answer.give({"error": problem}, [problem], code)
    else:
        onward = next_command("run", "--rules", short_path(harms.rules), *rerun)
        answer.give(vars(harms), [repr(harms), onward], code)
