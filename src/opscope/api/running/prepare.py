"""The last look at the options before a run's folder is made: bad input must cost no run."""

from pathlib import Path

from opscope.api.running.options import Options
from opscope.messages import say


def check_options(options: Options) -> None:
    if options.config is not None:
        _check_config(Path(options.config))
        return
    selectors = options.settings().selectors
    modules_only = all(s.path is not None and s.kernel is None for s in selectors)
    if options.depth == "kernel" and selectors and modules_only:
        name = selectors[0].text
        say(f'"{name}" is the module alone; for the kernels in it, select "in:{name}"')


def _check_config(file: Path) -> None:
    from opscope.values.config import read_config

    if not file.exists():
        say(f"{file} does not exist yet; dumping begins once it does, with dump_enable true")
    elif not read_config(file).enabled:
        say(f"{file}: dump_enable is not true; dumping begins once it is")
