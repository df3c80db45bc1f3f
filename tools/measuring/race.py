"""The wait for a solved lander: our preset, and then Stable-Baselines3 with the Zoo's settings."""

import subprocess
from pathlib import Path

from measuring import page, scoring
from measuring.rows import ROWS

ROW = "race-lander"
SEED = 2000
ZOO_STEPS = 1_000_000


def measure(peers: Path) -> list[str]:
    """Each side's score and CPU seconds, and how many times longer the peer takes."""
    folder = scoring.RUNS / f"{ROW}-seed{SEED}"
    scoring.measure(ROWS["ppo-lander"], SEED, folder)
    ours = page.score_of(folder)
    command = [peers, Path(__file__).with_name("peers.py"), "lander", ZOO_STEPS, SEED]
    printed = subprocess.check_output([*map(str, command)], text=True)
    score, seconds = map(float, printed.split()[-2:])
    figures = [round(x) for x in (ours["mean"], ours["seconds"], score, seconds)]
    return [*map(str, figures), f"{figures[3] / figures[1]:.1f}×"]
