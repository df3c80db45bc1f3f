import json
import os
import sys
from pathlib import Path

import pytest
import sweep
from helpers import ROOT, python, read_log, source

SWEEP = ROOT / "tools/sweep.py"


def test_passes_flags_on_survives_failures_skips_and_resumes():
    flags = "hill_climbing ars --env toy_envs:Follow-v0 --seeds 2 --steps 200 --top 2".split()
    first = python(SWEEP, *flags)
    assert first.returncode and "2 of 4 runs failed" in first.stderr and "--top" in first.stdout
    folders = sorted(Path("runs").iterdir())
    configs = [json.loads((folder / "config.json").read_text()) for folder in folders]
    assert [(x["seed"], x["top"], x["workers"]) for x in configs] == [(0, 2, 1), (1, 2, 1)]

    (folders[1] / "config.json").write_text(json.dumps(configs[1] | {"steps": 400}))
    (folders[1] / "score.json").unlink()  # so it is unfinished
    second = python(SWEEP, *flags[1:])
    score = json.loads((folders[0] / "score.json").read_text())["mean"]
    assert f"{folders[0]}: skipped, score {score:.2f}" in second.stdout, second.stderr
    assert f"{folders[1]}-try2: done, score" in second.stdout
    assert [read_log(folder)[-1]["steps"] for folder in sorted(Path("runs").iterdir())] == [
        "240",
        "240",
        "400",
    ]


def test_a_grid_of_an_extra_by_its_bare_name():
    flags = "cem --env toy_envs:Follow-v0 --steps 80 --seeds 1".split()
    flags += ["--grid", "extra_noise=0.01, 0.1", "--grid", "hidden=0,2"]
    assert python(SWEEP, *flags).stdout.count("done, score") == 4
    configs = [json.loads(path.read_text()) for path in Path("runs").glob("*/config.json")]
    points = sorted((x["extra_noise"], x["hidden"]) for x in configs)
    assert points == [(0.01, 0), (0.01, 2), (0.1, 0), (0.1, 2)]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_jobs_are_the_cores_that_the_process_may_use():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import sweep"
    assert python("-c", f"{code}; print(sweep.CORES)", cwd=ROOT / "tools").stdout == "1\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("arz", "arz"),
        ("ars --seeds 0", "--seeds"),
        ("ars --seed 3", "use --seeds"),
        ("ars --grid seed=1,2", "use --seeds"),
        ("ars --grid noise", "NAME=A,B,C"),
        ("ars --grid noise=1,2 --noise 3", "--noise is in --grid"),
    ],
)
def test_mistakes(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sweep.py", *flags.split()])
    with pytest.raises(SystemExit) as stop:
        sweep.main()
    assert stop.value.code and cause in f"{stop.value.code} {capsys.readouterr().err}"


def test_two_files_of_one_name_are_two_rows():
    files = [Path("alice/my_ars.py"), Path("bob/my_ars.py")]
    for path in files:
        path.parent.mkdir()
        path.write_text(source("ars"), encoding="utf-8")
    python(SWEEP, *files, *"ars --env toy_envs:Follow-v0 --steps 1 --seeds 1".split())
    table = python(ROOT / "tools/compare.py", "runs/*").stdout
    assert all(f"| {name} |" in table.replace("\\", "") for name in [*files, "ars"])
