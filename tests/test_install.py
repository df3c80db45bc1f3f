import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ENVIRON, ROOT, SCRIPTS, python


@pytest.mark.skipif(not shutil.which("sh"), reason="runs POSIX entry points")
def test_a_wheel_runs_outside_the_checkout():
    shutil.copytree(
        ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "docs", "*.egg-info")
    )
    for step in [
        "build --wheel --no-isolation --outdir dist source",
        "pip install --no-deps --no-index --find-links dist --target site onefile-rl",
    ]:
        result = python("-m", *step.split())
        assert result.returncode == 0, result.stdout + result.stderr
    assert {path.stem for path in Path("site").glob("*.py")} == set(SCRIPTS)

    env = ENVIRON | {"PYTHONPATH": str(Path("site").resolve())}
    flags = ["--env", "CartPole-v1", "--steps", "1", "--out", "runs/a"]
    assert python("-m", "ars", *flags, env=env).returncode == 0
    flags[-1] = "short"
    assert python("-m", "onefile_minimal.ars", *flags, env=env).returncode == 0
    assert '"script": "minimal/ars"' in Path("short/config.json").read_text()
    assert (
        python(
            "-m", "onefile_minimal.extras.multipoint", *flags[:4], "--out", "extra", env=env
        ).returncode
        == 0
    )
    for command, words in [
        ("onefile-watch runs/a --gif a.gif", "Score"),
        ("onefile-sweep ars --env CartPole-v1 --steps 1 --seeds 1 --first-seed 1", "done"),
        ("onefile-sweep tabular_pg --steps 1 --seeds 1 --out more", "done"),
        (f"onefile-watch {ROOT}/tests/runs_v1/tabular_pg", "Score"),
        ("onefile-compare runs/*", "| CartPole-v1 | ars | 2 |"),
    ]:
        result = subprocess.run(
            f"site/bin/{command}".split(), env=env, capture_output=True, text=True
        )
        assert words in result.stdout, result.stderr
