"""The commands that would turn a verdict of "differs" into one of the others."""

import itertools
from pathlib import Path

from opscope.api.inspections.stored import read_stored
from opscope.api.llama.diffing import is_llama_folder
from opscope.messages import shell_line
from opscope.report.text import short_path
from opscope.store.run import RunFolder
from opscope.values.diff.outcome import Outcome
from opscope.values.diff.search import Request

# The options of `opscope dump` that a new recording sets for itself, and whether each has a value.
_REPLACED = dict.fromkeys(
    ("-o", "--output", "--task", "--depth", "--only", "--config", "--format"), True
)
_REPLACED |= dict.fromkeys(("--force", "--json"), False)
# Those that say how a model is loaded, which `--replay` takes too.
_LOADING = {"--dtype": True, "--attention": True, "--device": True, "--trust-remote-code": False}


def how_to_settle(
    outcome: Outcome, reference: RunFolder, candidate: RunFolder, request: Request
) -> str | None:
    if outcome.unsettled_round is None:
        return None
    stores = reference, candidate
    commands = [_dump_command(store) for store in stores]
    folders = [short_path(store.folder) for store in stores]
    can_be_replayed = outcome.candidate_has_values or is_llama_folder(candidate.folder)
    if can_be_replayed and outcome.rerun is None and request.replay is None:
        model = _model_in(commands[0][1]) if commands[0] else []
        command = shell_line(*_diff_command(folders, request), "--replay", *model or ["MODEL"])
        if model:
            return command
        if None in commands or is_llama_folder(candidate.folder):
            return f"{command} (in Python: opscope.diff(a, b, replay=the_reference_model))"

    if outcome.rerun == "model":
        return None
    if outcome.rerun is not None or None in commands:
        return (
            "opscope.compare(reference_model, candidate_model, inputs), or record both with "
            'task="tensor", depth="kernel" and run opscope diff on those'
        )
    # Stored kernels can be rerun without the model, so this works for any program.
    folders = [_unused(f"{folder.rstrip('/')}-kernels") for folder in folders]
    settings = [
        "--task",
        "tensor",
        "--depth",
        "kernel",
        "--only",
        f"@round=0-{outcome.unsettled_round}",
    ]
    lines = [
        [*command[0], *settings, "-o", folder, *command[1]]
        for command, folder in zip(commands, folders, strict=True)
        if command is not None
    ]
    return " && ".join(shell_line(*words) for words in [*lines, _diff_command(folders, request)])


def _diff_command(folders: list[str], request: Request) -> list[str]:
    """Repeat the options, without which the second diff would pair or judge other ops."""
    options = {
        "--names": [f"{ours}={theirs}" for ours, theirs in request.names.items()],
        "--precision": request.declared.as_typed(),
        "--only": [selector.text for selector in request.only],
        "--ignore": [selector.text for selector in request.ignore],
    }
    words = (word for flag, values in options.items() for value in values for word in (flag, value))
    return ["opscope", "diff", *folders, *words]


def _dump_command(store: RunFolder) -> tuple[list[str], list[str]] | None:
    """Return how the run was started, up to `dump`, and the options and target that follow."""
    words = store.manifest.get("command", [])
    start = next((n for n, word in enumerate(words) if Path(word).name == "opscope"), len(words))
    if store.manifest.get("kind") == "inspect":
        typed = read_stored(store)[0].target  # Its other options are not a dump's.
    else:
        typed = words[start + 2 :] if words[start + 1 : start + 2] == ["dump"] else []
    if not typed:
        return None
    ranks = len(store.ranks()) if store.manifest.get("launch") else 1
    launcher = ["torchrun", f"--nproc-per-node={ranks}", "-m"] if ranks > 1 else []

    kept, rest = [], iter(typed)
    for word in rest:
        name = word.partition("=")[0]
        if _starts_program(word):
            kept += [word, *rest]
        elif name not in _REPLACED:
            kept.append(word)
        elif _REPLACED[name] and name == word:
            next(rest, None)
    return [*launcher, "opscope", "dump"], kept


def _model_in(words: list[str]) -> list[str]:
    """Return the model's name and the options that loaded it; nothing for a program."""
    model, loading = None, []
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if _starts_program(word):
            return []
        if name == "--model":
            model = value or following
        elif name in _LOADING:
            loading += [word, following] if _LOADING[name] and not equals else [word]
    return [model, *loading] if model else []


def _starts_program(word: str) -> bool:
    """All that follows such a word is the program's."""
    return word in ("-m", "--") or word.endswith(".py")


def _unused(name: str) -> str:
    names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(name for name in names if not Path(name).exists())
