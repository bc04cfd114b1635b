"""Fuzzes the parsers with atheris: `PYTHONPATH=tests python -m fuzzing SECONDS [TARGET...]`.

An input that raises anything but `InputError`, hangs or takes 3 GB is kept in build/fuzzing.
"""

import contextlib
import gc
import multiprocessing
import random
import sys
import tempfile
import traceback
from pathlib import Path
from types import FunctionType

import atheris
from fuzzing.damage import damaged
from fuzzing.targets import TARGETS

from opscope import InputError

FINDINGS = Path("build/fuzzing")


def instrument():
    """atheris's import hook cannot see through the loader of an editable install."""
    for found in gc.get_objects():
        if type(found) is FunctionType and str(found.__module__).startswith("opscope."):
            atheris.instrument_func(found)


def mutated(content, most_bytes, seed):
    chance = random.Random(seed)
    if chance.random() < 0.3:
        return atheris.Mutate(content, most_bytes)
    return damaged(content, chance)[:most_bytes]


def fuzz(name, seconds, scratch):
    target = TARGETS[name]

    def attempt(content):
        try:
            with contextlib.suppress(InputError):
                target.result(content, scratch / "input")
        except Exception as error:  # Go on, so that one fault hides no other.
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if "opscope" in frame.filename][-1]
            file = FINDINGS / f"{name}-{Path(last.filename).stem}-{last.lineno}"
            if not file.exists():
                file.write_bytes(content)
                print(f"{file}: {error!r:.200}", flush=True)

    (corpus := scratch / "corpus").mkdir()
    (corpus / "sample").write_bytes(target.sample)
    options = [f"-max_total_time={seconds}", f"-max_len={len(target.sample) + 6000}", "-seed=1"]
    options += ["-timeout=20", "-rss_limit_mb=3000", f"-artifact_prefix={FINDINGS}/{name}-"]
    options += ["-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, *options, str(corpus)], attempt, custom_mutator=mutated)
    atheris.Fuzz()


def main(seconds, *names):
    FINDINGS.mkdir(parents=True, exist_ok=True)
    for target in TARGETS.values():  # Some readers are imported only once they are needed.
        with tempfile.TemporaryDirectory() as scratch:
            target.result(target.sample, Path(scratch))
    instrument()
    for name in names or TARGETS:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            # libFuzzer ends the process that it runs in.
            child = multiprocessing.get_context("fork").Process(
                target=fuzz, args=(name, int(seconds), Path(scratch))
            )
            child.start()
            child.join()
    sys.exit(any(FINDINGS.iterdir()))


main(*sys.argv[1:])
