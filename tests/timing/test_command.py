"""`opscope profile`, on a real script."""

import json

import pytest

SCRIPT = """
import sys, time, torch

library = torch.library.Library("test", "DEF")
library.define("nap(Tensor x) -> Tensor")
library.impl("nap", lambda x: time.sleep(0.1) or x.clone(), "CPU")

class Nap(torch.nn.Module):
    def forward(self, x):
        return torch.ops.test.nap(x)

model = torch.nn.Sequential(torch.nn.Linear(8, 8), Nap())
for _ in range(3):
    model(torch.ones(2, 8))
print("the program's own output")
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "nap.py").write_text(SCRIPT)
    return "nap.py"


def test_a_sweep_is_stored_shown_again_and_replaced_whole(cli, script, out):
    done = cli("profile", "--threads", "2,1", "--json", "-o", out, script, 0)
    sweep = json.loads(done.stdout)["sweep"]
    worst = sweep["sections"][0]["losses"][0]
    assert (sweep["threads"], worst["name"], worst["reason"]) == ([1, 2], "1/test.nap", "serial")
    assert done.stderr.count("the program's own output") == 2
    assert json.loads(cli("show", out, "--json").stdout)["sweep"] == sweep
    (alone,) = json.loads(cli("show", out, "--threads", 1, "--json").stdout)["sections"]
    assert (alone["threads"], alone["rounds"]) == (1, 2)
    assert alone["peak_bytes_per_s"] > 0

    options = "--force", "--only", "1", "--warm-up", 0, "--table", "stderr", "-o", out
    done = cli("profile", *options, script, 3, code=3)
    assert "Slowest op kind: test.nap" in done.stdout
    assert "warm-up" not in done.stdout
    assert done.stderr.count("ggml-profile:| node idx |") == 3
    assert not any((out / "sweep").iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--threads", "1,0", "nap.py"], '--threads: "0" is not a thread count'),
        (["--table", "nap.py", "nap.py"], "nap.py: it exists already"),
        (["--backward", "--", "llama-cli", "-m", "x"], "--backward is for PyTorch"),
        (["--dtype", "bf16", "--", "llama-cli"], "--dtype is for --model"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(cli, script, tmp_path, words, message):
    assert message in cli("profile", *words, code=2).stderr
    assert not (tmp_path / "opscope-runs").exists()
