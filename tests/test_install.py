import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ENVIRON, ROOT, python
from runfolder.scripts import SEVEN


@pytest.mark.skipif(not shutil.which("sh"), reason="runs POSIX entry points")
def test_every_command_of_a_wheel_runs_outside_the_checkout():
    unwanted = shutil.ignore_patterns(".*", "runs", "build", "docs", "tests", "*.egg-info")
    shutil.copytree(ROOT, "source", ignore=unwanted)
    for step in [
        "build --wheel --no-isolation --outdir dist source",
        "pip install --no-deps --no-index --find-links dist --target site onefile-rl",
    ]:
        result = python("-m", *step.split())
        assert result.returncode == 0, result.stdout + result.stderr
    assert {path.stem for path in Path("site").glob("*.py")} == set(SEVEN)

    env = ENVIRON | {"PYTHONPATH": str(Path("site").resolve())}
    flags = ["--env", "CartPole-v1", "--steps", "1", "--eval-episodes", "1", "--out"]
    assert python("-m", "ars", *flags, "runs/a", env=env).returncode == 0
    assert python("-m", "onefile_extras.cem", *flags, "extra", env=env).returncode == 0
    for command, words in [
        ("watch extra --plot a.png", "Wrote a.png"),
        ("sweep cem --env CartPole-v1 --steps 1 --seeds 1", "done, score"),
        ("compare runs/*", "| CartPole-v1 | cem | 1 |"),
        ("resume extra --steps 2000", "Score"),
        (f"upgrade {ROOT}/tests/stored/format_1_first/tabular_pg --out new", "Wrote new"),
        ("exercise cem --out my_cem.py", "Wrote my_cem.py"),
        ("exercise cem --check site/onefile_extras/cem.py", "4 of 4 right"),
        ("doctor hill_climbing --actions discrete", "No fault found"),
    ]:
        words_given = f"site/bin/onefile-{command}".split()
        result = subprocess.run(words_given, env=env, capture_output=True, text=True)
        assert words in result.stdout, result.stdout + result.stderr
