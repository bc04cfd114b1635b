"""The sdist, and the wheel built from it, as users get them. `make dist` builds both and runs this.

The wheel is installed in new environments, and run from outside the checkout.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from gguf_models import llama_program, tiny_llama, write_gguf

ROOT = Path(__file__).parents[2]
DIST = os.environ.get("OPSCOPE_DIST")
PINS = ROOT / "requirements-dev.txt"
LIBRARIES = {
    f"opscope/kernels/_native{sysconfig.get_config_var('EXT_SUFFIX')}",
    "opscope/kernels/libopscope_ggml.so",
    "opscope/kernels/libopscope_ggml_dump.so",
}
SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    model(torch.ones(4, 8)).sum().backward()
    optimiser.step()
"""
RULES = """
watch:
  enabled: true
  layers: {layer_name_regex_pattern: ".*"}
  transformer_engine:
    LogTensorStats: {enabled: true, tensors: [activation], stats: [max]}
"""

pytestmark = [
    pytest.mark.skipif(not DIST, reason="OPSCOPE_DIST names no folder of archives; run make dist"),
    pytest.mark.timeout(900),
]


@dataclass(frozen=True)
class Environment:
    home: Path

    def shell(self, line, folder, code=0):
        """Run a line as in a shell where this environment is active, and return all its output."""
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        variables["PATH"] = f"{self.home / 'bin'}{os.pathsep}{variables['PATH']}"
        # A model with random weights prints bytes that are no text.
        done = subprocess.run(
            ["bash", "-ec", line], cwd=folder, env=variables, capture_output=True, errors="replace"
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr + done.stdout

    def install(self, *requirements):
        pip = [sys.executable, "-m", "pip", "--python", self.home / "bin" / "python", "install"]
        subprocess.run([*pip, "--quiet", "--no-compile", "-c", PINS, *requirements], check=True)

    @property
    def packages(self):
        return next(self.home.glob("lib/python*/site-packages"))


def new_environment(folder):
    venv.create(folder, symlinks=True)
    return Environment(folder)


def archive(pattern):
    [file] = Path(DIST).absolute().glob(pattern)
    return file


def checkout_files(*folders):
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *folders]
    names = subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The wheel, without extras. The space is there to trip the scripts and LD_PRELOAD."""
    environment = new_environment(tmp_path_factory.mktemp("bare env"))
    environment.install("torch")
    environment.install(archive("*.whl"))
    yield environment
    shutil.rmtree(environment.home)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)


def test_the_sdist_is_the_checkout():
    """So installing from git builds what the sdist builds."""
    with tarfile.open(archive("*.tar.gz")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == checkout_files() | {"PKG-INFO"}


def test_the_wheel_is_the_package_and_its_libraries():
    with zipfile.ZipFile(archive("*.whl")) as wheel:
        names = {name for name in wheel.namelist() if not re.search(r"\.dist-info/|/$", name)}
    assert names == {name.removeprefix("src/") for name in checkout_files("src")} | LIBRARIES
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    assert archive("*.whl").stem.endswith(f"{python}-{python}-linux_{os.uname().machine}")


@pytest.mark.parametrize("library", sorted(LIBRARIES))
def test_a_library_needs_the_c_library_alone(bare, library):
    dynamic = subprocess.check_output(["readelf", "--dynamic", bare.packages / library], text=True)
    needed = set(re.findall(r"\(NEEDED\).*\[(.+?)\.so", dynamic))
    assert "libc" in needed
    system = {"libc", "libm", "libdl", "libpthread", "libgcc_s"}
    assert {name for name in needed if not name.startswith("ld-")} <= system
    assert not re.search("RPATH|RUNPATH", dynamic)


def test_inspect(bare, script, tmp_path):
    bare.shell("opscope inspect -o run train.py", tmp_path)
    manifest = json.loads((tmp_path / "run" / "manifest.json").read_text())
    assert [unit["path"] for unit in manifest["model"]] == ["", "0", "1", "2"]


def test_report(bare, tmp_path):
    sample = shlex.quote(str(ROOT / "tests/store/samples/v1"))
    bare.shell(f"opscope report {sample} -o page.html", tmp_path)
    styles = (ROOT / "src/opscope/report/page/assets/page.css").read_text()
    assert styles.strip() in (tmp_path / "page.html").read_text()


def test_the_shell_scripts(bare, script, tmp_path):
    (tmp_path / "config.json").write_text('{"dump_enable": true}')
    lines = """
        source "$(opscope scripts)/load.sh"; python train.py
        source "$(opscope scripts)/unload.sh"; python train.py
    """
    bare.shell(lines, tmp_path)
    [run] = (tmp_path / "opscope-runs").iterdir()
    assert list(run.glob("tensors/*.parquet"))


def test_under_torchrun(bare, script, tmp_path):
    bare.shell("torchrun --standalone --nproc-per-node 2 -m opscope dump -o run train.py", tmp_path)
    assert {file.stem for file in tmp_path.glob("run/tensors/*")} == {"rank-0", "rank-1"}


@pytest.mark.parametrize(("command", "table"), [("profile", "timings"), ("dump", "tensors")])
def test_the_llama_cpp_libraries(bare, model, tmp_path, command, table):
    program = shlex.quote(llama_program("llama-completion"))
    write_gguf(model, tmp_path / "model.gguf")
    bare.shell(f"opscope {command} -o run -- {program} -m model.gguf -p th -n 1 -t 1", tmp_path)
    assert "model.layers.2" in bare.shell("opscope show run --only layer:2", tmp_path)
    assert list(tmp_path.glob(f"run/{table}/*.parquet"))


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("opscope tune {model}", "transformers"),
        ("opscope bench {model}", "transformers"),
        ("opscope diff --model {model} --candidate-dtype bf16", "transformers"),
        ("opscope comm generate --hf-config someone/model", "huggingface_hub"),
        ("opscope export {root}/tests/comm/samples/generated-v1 --format chakra", "protobuf"),
    ],
)
def test_a_missing_extra_is_named(bare, model, tmp_path, line, package):
    typed = line.format(model=shlex.quote(str(model)), root=shlex.quote(str(ROOT)))
    [said] = bare.shell(typed, tmp_path, code=2).splitlines()
    assert re.search(f"needs the {package} package; run pip install '?{package}", said)
    assert not list(tmp_path.iterdir())


def test_rules_run_without_tensorboard(bare, script, tmp_path):
    (tmp_path / "rules.yaml").write_text(RULES)
    assert "pip install 'tensorboard" in bare.shell(
        "opscope run --rules rules.yaml train.py", tmp_path
    )


def test_the_advice_works(bare, model, tmp_path):
    inspect = f"python -m opscope inspect {shlex.quote(str(model))}"
    advice = bare.shell(inspect, tmp_path, code=2).partition("run pip install ")[2]
    # Laid over the bare one, which stays bare.
    full = new_environment(tmp_path / "full")
    (full.packages / "bare.pth").write_text(str(bare.packages))
    full.install(*shlex.split(advice))
    assert "model.layers.2" in full.shell(inspect, tmp_path)
    shutil.rmtree(full.home)
