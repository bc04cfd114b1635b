"""Sweeps of the thread count, and diffs of two profiles, with planted causes."""

import csv
import json
import random
from pathlib import Path

import pytest
from profiles import US, Builder, Op, even, model_ops

import opscope

DUMP = Path(__file__).parents[1] / "store" / "samples" / "v1"


def noisy(folder, seed, rounds=20, slow=1.0, noise=0.15, extra=()):
    chance, builder = random.Random(seed), Builder(folder)
    for _ in range(rounds):
        ops = [Op(f"blocks.{n}.mlp", "aten.mm", 100 * (slow if n == 3 else 1)) for n in range(12)]
        for op in ops:
            interrupted = 20 if chance.random() < 0.02 else 1
            op.serial *= chance.lognormvariate(0, noise) * interrupted
        builder.round([*ops, *extra])
    return builder.close()


def changed(found):
    return {c.name: c.verdict for c in found.sections[0].by["op"] if c.is_change}


def test_a_sweep_ranks_ops_and_gives_each_its_reason(cli, out):
    moved = {"moved_bytes": 1_500_000, "flops": 1000}
    at_four = {
        "ideal": Op("", "", regions=even(2000, 4)),
        "loop": Op("", "", serial=400),
        "skewed": Op("", "", regions=(((0, 340, 0), *[(0, 20, 0)] * 3),)),
        "single": Op("", "", regions=(((0, 240, 0), *[(0, 0.1, 0)] * 3),)),
        "stream": Op("", "", regions=even(640, 4), columns=moved),
        "crowded": Op("", "", regions=even(480, 4), columns={"flops": 10**7}),
        "tiny": Op("", "", regions=(((20, 1, 0),) * 4,)),
    }
    alone = dict(zip(at_four, (2000, 400, 400, 240, 200, 200, 4), strict=True))
    many = [Op(k, "aten.mm", v.serial, v.regions, columns=v.columns) for k, v in at_four.items()]
    Builder(out, threads=4).round(many).round(many).close(peaks=(100e9, 10e9))
    few = [Op(path, "aten.mm", serial) for path, serial in alone.items()]
    Builder(out / "sweep" / "threads-1", threads=1).round(few).round(few).close()

    (section,) = json.loads(cli("show", out, "--json").stdout)["sweep"]["sections"]
    found = [(x["name"][:-8], round(x["lost_ns"] / US), x["reason"]) for x in section["losses"]]
    assert found == [
        ("loop", 300, "serial"),
        ("skewed", 240, "unbalanced"),
        ("single", 180, "serial"),
        ("stream", 110, "memory"),
        ("crowded", 70, "contention"),
        ("tiny", 20, "synchronisation"),
        ("ideal", 0, None),
    ]
    assert sum(section["lost_ns_by_reason"].values()) == pytest.approx(section["lost_ns"])
    text = cli("show", out, "--by", "layer").stdout
    assert text.startswith("Forward runs 1.93x as fast on 4 threads as on 1")
    assert "bound by memory" in text


def test_stalls_that_wander_are_blamed_on_no_op(out):
    many, few = Builder(out), Builder(out / "sweep" / "threads-1", threads=1)
    for hit in range(5):
        many.round([Op(f"m{n}", "aten.mm", 900 * (n == hit), even(100)) for n in range(5)])
        few.round([Op(f"m{n}", "aten.mm", 100) for n in range(5)])
    few.close()
    text = opscope.load_run(many.close()).summary()
    assert "Time lost in forward: 100% stalls." in text
    assert "aten.mm" not in text


def test_a_sweep_that_changed_nothing_says_so(cli, out):
    for folder in (out, out / "sweep" / "threads-1"):
        Builder(folder).round(model_ops()).close()
    assert "did not run with two different thread counts" in cli("show", out).stdout


@pytest.mark.parametrize("rounds", [3, 5, 20, 200])
def test_noise_is_not_called_a_change(tmp_path, rounds):
    found = opscope.diff(noisy(tmp_path / "a", 1, rounds), noisy(tmp_path / "b", 2, rounds))
    assert (found.verdict, found.culprit, changed(found)) == ("same", None, {})


def test_a_planted_slowdown_is_found_through_the_noise(cli, tmp_path):
    cast = [Op("head", "aten._to_copy", 50)]
    before, after = noisy(tmp_path / "a", 1), noisy(tmp_path / "b", 2, slow=8, extra=cast)
    found = opscope.diff(before, after)
    assert (found.verdict, found.culprit) == ("slower", "blocks.3.mlp")
    assert changed(found) == {"blocks.3.mlp/aten.mm": "slower", "head/aten._to_copy": "added"}
    assert found.sections[0].by["layer"][0].ratio == pytest.approx(8, rel=0.25)
    backwards = {"blocks.3.mlp/aten.mm": "faster", "head/aten._to_copy": "removed"}
    assert changed(opscope.diff(after, before)) == backwards
    assert opscope.diff(before, after, ignore=["layer:3", "head"]).verdict == "same"

    text = cli("diff", before, after, "-o", "saved").stdout
    assert "x slower" in text.splitlines()[0]
    assert json.loads((tmp_path / "saved" / "diff.json").read_text())["culprit"] == "blocks.3.mlp"
    with (tmp_path / "saved" / "table.csv").open() as table:
        assert ("blocks.3", "slower") in [(r["name"], r["verdict"]) for r in csv.DictReader(table)]


def test_a_large_change_is_found_however_noisy_the_slow_run(tmp_path):
    steady, wild = Builder(tmp_path / "a"), Builder(tmp_path / "b")
    for scale in (5, 8, 30, 40) * 4:
        steady.round(model_ops())
        wild.round(model_ops(scale))
    assert opscope.diff(steady.close(), wild.close()).verdict == "slower"


def test_one_round_cannot_tell(tmp_path):
    found = opscope.diff(noisy(tmp_path / "a", 1, 1), noisy(tmp_path / "b", 2, 1, slow=8))
    assert (found.verdict, changed(found)) == ("unknown", {})
    assert "cannot be told from noise with 1 round" in str(found)


def test_what_cannot_be_compared_is_refused(cli, tmp_path):
    run = noisy(tmp_path / "a", 1, 1)
    assert "is a profile, which holds times" in cli("diff", DUMP, run, code=2).stderr
    assert "--replay is for values" in cli("diff", run, run, "--replay", run, code=2).stderr
    decode = Builder(tmp_path / "b").round(model_ops(), "decode").close()
    for arguments, options, message in [
        ((run, decode), {}, "two profiles of the same work"),
        ((run, run), {"only": "block.3"}, "matches no op"),
        ((run, run), {"precision": "int8"}, "precision is for values"),
        ((run, tmp_path / "missing"), {}, "does not exist"),
    ]:
        with pytest.raises(opscope.InputError, match=message):
            opscope.diff(*arguments, **options)
    with pytest.raises(opscope.InputError, match="profiles hold times"):
        opscope.assert_close(run, run)


def test_a_run_of_some_ops_is_not_taken_for_one_that_lost_the_rest(tmp_path):
    whole = Builder(tmp_path / "a").round(model_ops()).close()
    some = Builder(tmp_path / "b").round(model_ops()[:1], only=["embed"]).close()
    assert opscope.diff(whole, some).notices == [
        "what was recorded was every op, and is only embed"
    ]


def test_a_sweep_of_some_ops_does_not_put_the_rest_between_ops(out):
    for folder, threads in ((out, 2), (out / "sweep" / "threads-1", 1)):
        ops = [Op("a", "aten.mm", 10), Op("b", "aten.mm", 900)]
        Builder(folder, threads=threads).round(ops).close()
    assert "99% all else, 1% serial" in opscope.load_run(out).summary(only="a")


@pytest.mark.parametrize(
    ("facts", "note"),
    [
        ({"hardware": {"cores": 1}}, "2 threads had to share 1 core"),
        (
            {
                "hardware": {"cores": 2},
                "machine_peaks": {"2": {"flops_per_s": 1, "bytes_per_s": 1, "was_busy": True}},
            },
            "Other programs had the cores",
        ),
    ],
)
def test_a_sweep_on_shared_cores_says_so(out, facts, note):
    for folder, threads in ((out, 2), (out / "sweep" / "threads-1", 1)):
        Builder(folder, threads=threads).round(model_ops()).close()
    file = out / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | facts))
    assert note in opscope.load_run(out).summary()


def test_a_change_between_the_ops_is_named(tmp_path):
    for name, pause in (("a", 100), ("b", 900)):
        builder = Builder(tmp_path / name)
        for _ in range(5):
            builder.round([*model_ops(), Op("", "none", pause, columns={"state": "skipped"})])
        builder.close()
    assert "Between the ops of forward: 106 us to 906 us." in repr(
        opscope.diff(tmp_path / "a", tmp_path / "b")
    )
