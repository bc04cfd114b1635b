"""The command that acts on each kind of finding. A model in Python gets a line of Python."""

from pathlib import Path

from opscope.api.inspections.stored import Origin, Traffic
from opscope.report.text import command, short_path
from opscope.store.folder import PROFILE, SUGGESTED_RULES


class Advice:
    def __init__(self, folder: Path, origin: Origin) -> None:
        self._folder, self._target, self._ranks = folder, origin.target, origin.world_size
        self._is_model = self._target[:1] == ["--model"]

    def open(self, name: str, depth: str = "module") -> str:
        deeper = ["--depth", depth] if depth != "module" else []
        return command("show", short_path(self._folder), "--only", name, *deeper)

    def show(self, *options: str) -> str:
        return command("show", short_path(self._folder), *options)

    def profile(self, *options: str) -> str:
        return command("show", short_path(self._folder / PROFILE), *options)

    def find_nan(self, layer: str) -> str:
        if not self._target:
            return self.open(layer, "kernel")
        return self._launched("dump", "--until-nan", *self._target)

    def keep_precise(self) -> str:
        rules = short_path(self._folder / SUGGESTED_RULES)
        if not self._target:
            return f"with opscope.rules(model, {rules!r}): ..."
        return self._launched("run", "--rules", rules, *self._target)

    def sweep(self, threads: int) -> str:
        if not self._target or self._ranks > 1:
            return self.profile("--by", "thread")
        return command("profile", "--threads", f"1,{threads}", *self._target)

    def try_int8(self) -> str:
        if not self._target:
            return "opscope.tune(model, calibration=[inputs])"
        if not self._is_model:
            return self._launched("run", "--recipe", "int8", *self._target)
        return command("tune", *self._without("--generate", "--dtype", "--device")[1:])

    def try_fp8(self) -> str:
        if not self._target:
            return 'opscope.inspect(model, inputs, recipe="fp8")'
        return self._launched("inspect", "--recipe", "fp8", *self._without("--generate"))

    def price(self, traffic: Traffic, layer: str) -> str:
        if not (self._is_model and traffic.is_published):
            return self.open(layer)
        flags = [f"--{name}={value}".removesuffix("=True") for name, value in traffic.flags.items()]
        model = self._target[1]
        return command("comm", "predict", "--hf-config", model, *flags, "--cluster", "h100")

    def _launched(self, *words: str) -> str:
        launcher = f"torchrun --nproc-per-node={self._ranks} -m " if self._ranks > 1 else ""
        return launcher + command(*words)

    def _without(self, *options: str) -> list[str]:
        """A program's own arguments are left as they are."""
        words = list(self._target)
        for option in options if self._is_model else ():
            if option in words:
                del words[words.index(option) : words.index(option) + 2]
        return words
