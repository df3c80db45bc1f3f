import json
from pathlib import Path

import benchmark
import pytest
from benchmark_rows import Row
from helpers import ROOT, python, read_log

SWEEP = ROOT / "tools/sweep.py"


def test_passes_flags_on_survives_failures_skips_and_resumes():
    flags = "hill_climbing ars --env toy_envs:Follow-v0 --seeds 2 --steps 200 --top 2".split()
    first = python(SWEEP, *flags)
    assert first.returncode and "2 of 4 runs failed" in first.stderr and "--top" in first.stdout
    folders = sorted(Path("runs").iterdir())
    configs = [json.loads((folder / "config.json").read_text()) for folder in folders]
    assert [(x["seed"], x["top"], x["workers"]) for x in configs] == [(0, 2, 1), (1, 2, 1)]

    (folders[1] / "config.json").write_text(json.dumps(configs[1] | {"steps": 400}))  # unfinished
    second = python(SWEEP, *flags[1:])
    assert second.returncode == 0
    assert f"{folders[0]}: skipped" in second.stdout and f"{folders[1]}: done" in second.stdout
    assert [read_log(folder)[-1]["steps"] for folder in folders] == ["240", "400"]


@pytest.mark.parametrize("flags", ["arz", "ars --seeds 0", "ars --seed 3"])
def test_mistakes(flags):
    result = python(SWEEP, *flags.split())
    assert result.returncode and flags.split()[-1 if flags == "arz" else 1] in result.stderr


def test_the_benchmark_measures_a_row_once_and_rewrites_its_line(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmark.scoring, "RUNS", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    row = Row("hill_climbing", "toy_envs:Counter-v0", seeds=1, steps=20, threshold=3)
    assert "3.0 after 30 steps" in benchmark.scoring.measure(row, 100)
    assert "skipped" in benchmark.scoring.measure(row, 100)
    assert benchmark.summary("toy", row)[:8] == [
        "Counter-v0",
        "20",
        "3.0",
        "3.0",
        "3",
        "1/1",
        "15",
        "5",
    ]
    page = "| `a` | old | old | note |\n| `ab` | old | old | note |"
    assert benchmark.rewrite(page, {"a": ["1", "2"]}) == page.replace("old | old", "1 | 2", 1)
