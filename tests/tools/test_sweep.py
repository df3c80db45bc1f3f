import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import sweep
from helpers import ROOT, python, read_log, source
from made_up_runs import SCORE, SEEDS, cells, command
from runfolder.scripts import SHIPPED, code_of

MY_ENV = """
import gymnasium as gym

gym.register("Mine-v0", "my_parts:Mine", max_episode_steps=2)
"""
MY_PARTS = """
import gymnasium as gym
import numpy as np
import rewards

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), rewards.reward(), False, False, {}
"""
MINE = "hill_climbing --env my_env:Mine-v0 --steps 200 --eval-every 1 --eval-episodes 1"


@pytest.fixture
def swept(monkeypatch, capsys, quick_sweeps):
    """Sweeps, and gives what was printed. Today's scripts count as released."""
    hashes = {name: [code_of(path)] for name, path in SHIPPED.items()}
    monkeypatch.setattr("comparison.versions.released", lambda: hashes)
    Path("my_env.py").write_text(MY_ENV)
    Path("my_parts.py").write_text(MY_PARTS)
    set_reward("1")

    def run(flags):
        monkeypatch.setattr(sys, "argv", ["sweep.py", *flags.split()])
        try:
            sweep.main()
        except SystemExit as stop:
            print(stop)
        return capsys.readouterr().out

    return run


def set_reward(expression):
    Path("rewards.py").write_text(f"calls = iter(range(10**6))\nreward = lambda: {expression}\n")


def configs():
    return [json.loads(path.read_text()) for path in sorted(Path("runs").glob("*/config.json"))]


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def as_the_last_release_left_it(folder):
    """Its name and its files have no hash of the code. The name is one that it really gave."""
    config = json.loads((folder / "config.json").read_text())
    del config["code"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "code.json").unlink()
    name = "hill_climbing-env-my_env-Mine-v0-steps-200-eval-every-1-eval-episodes-06ce94-seed"
    return folder.rename(f"runs/{name}{config['seed']}")


def test_a_grid_passes_flags_on_and_survives_failures(swept):
    flags = "hill_climbing ars --env CartPole-v1 --seeds 1 --steps 1 --top 2"
    out = swept(f"{flags} --grid normalize=true,false")
    assert "2 of 4 runs failed" in out and "--top" in out
    assert "ars.py gets --pool=thread --workers=1" in out and "hill_climbing.py gets" not in out
    points = sorted((x["normalize"], x["top"], x["workers"]) for x in configs())
    assert points == [(False, 2, 1), (True, 2, 1)] and len(list(Path("runs").iterdir())) == 2


def test_a_script_has_a_pool_only_if_it_really_has_one():
    own = "    workers: int = 3  # not --workers\n    pool: str = 'max'\n    env_kwargs: str"
    Path("mine.py").write_text(source("hill_climbing", [("    env_kwargs: str", own)]), "utf-8")
    assert sweep.probe(Path("mine.py"), "").pool == []
    assert sweep.probe(SHIPPED["multipoint"], "CartPole-v1").pool == ["workers"]


def test_an_edit_to_the_environment_is_never_skipped_resumed_or_pooled(swept):
    swept(f"{MINE} --seeds 2")
    first, second = sorted(Path("runs").iterdir())
    (second / "score.json").unlink()
    set_reward("2.5")
    out = swept(f"{MINE} --seeds 2")
    assert out.count("done, score 5.00") == 2 and "try2" not in out
    rows = cells(command("runs/*").out, SEEDS, SCORE, 1)
    assert sorted(row[:2] for row in rows) == [["2", "2.00"], ["2", "5.00"]]
    for *_, label in rows:  # a label's hash picks its folders
        assert len(list(Path("runs").glob(f"*-{label.partition(' env_code=')[2]}-*"))) == 2
    set_reward("1")
    assert f"{first}: skipped, score 2.00" in swept(f"{MINE} --seeds 1")


def test_two_files_of_one_name_and_an_edit_of_one_are_three_rows(swept):
    for owner in ["alice", "bob"]:
        Path(owner).mkdir()
        Path(owner, "my.py").write_text(source("hill_climbing"), "utf-8")
    flags = "alice/my.py bob/my.py --env CartPole-v1 --steps 1 --seeds 1"
    swept(flags)
    Path("bob/my.py").write_text(source("hill_climbing") + "# edited\n", "utf-8")
    out = swept(flags)
    assert out.count("skipped") == out.count("done") == 1
    edited = f"bob/my.py code={code_of(Path('bob/my.py'))[:6]}"
    labels = {label for (label,) in cells(command("runs/*").out, 1)}
    assert labels == {"alice/my.py", "bob/my.py code=original", edited}


def test_a_scripts_own_imports_and_default_task_are_its_code(swept):
    edits = [("import json\n", "import json\nimport extra\nimport rewards\n")]
    edits += [('env: str = "CartPole-v1"', 'env: str = "my_env:Mine"')]
    Path("mine.py").write_text(source("hill_climbing", edits), "utf-8")
    Path("extra.py").touch()
    program = sweep.probe(Path("mine.py"), "")
    assert [*program.script_imports] == ["extra", "rewards"]
    assert [*program.env_imports] == ["my_env", "my_parts", "rewards"]


def test_the_last_releases_sweep_is_carried_on_from_its_sound_folder(swept):
    swept(f"{MINE} --seeds 2")
    done, stopped = map(as_the_last_release_left_it, sorted(Path("runs").iterdir()))
    (stopped / "score.json").unlink()
    change_config(stopped, steps=400)
    for number in [2, 3]:  # interrupted resumes: with a checkpoint beyond its log, and with none
        leftover = Path(shutil.copytree(stopped, f"{stopped}-try{number}"))
        lines = (leftover / "progress.csv").read_text().splitlines(keepends=True)
        (leftover / "progress.csv").write_text("".join(lines[:2]))
    (leftover / "checkpoint.npz").unlink()

    out = swept(f"{MINE} --seeds 2")
    assert f"{done}: skipped, score 2.00" in out and f"{stopped}-try4: done" in out
    old, new = [Path(x, "progress.csv").read_text() for x in [stopped, f"{stopped}-try4"]]
    assert new.startswith(old) and int(read_log(f"{stopped}-try4")[-1]["steps"]) >= 400
    rows = [["hill_climbing steps=200", "1"], ["hill_climbing steps=400", "1"]]
    assert sorted(cells(command("runs/*").out, 1, SEEDS)) == rows

    (done / "code.json").unlink()  # with no record, a file that is newer than the run is an edit
    set_reward("2.5")
    assert "done, score 5.00" in swept(f"{MINE} --seeds 1")


@pytest.mark.parametrize(("sound_steps", "has_rows"), [(0, False), (100, True)])
def test_a_diverged_run_is_not_tried_again(swept, sound_steps, has_rows):
    set_reward(f"1 if next(calls) < {sound_steps} else float('nan')")
    assert "diverged: ValueError" in swept(f"{MINE} --seeds 1")
    out = swept(f"{MINE} --seeds 1")
    assert "diverged in an earlier sweep" in out and "1 of 1 runs failed or diverged" in out
    (folder,) = Path("runs").iterdir()
    assert (folder / "progress.csv").exists() == has_rows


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
