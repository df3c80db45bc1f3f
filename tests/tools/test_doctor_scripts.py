"""The doctor on scripts and notebooks that were not written for it."""

import json
from itertools import product
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from examination import report, rungs
from examination.clock import Meter
from examination.disguise import Disguise
from helpers import ROOT
from measuring import trial
from trial.consulting import doctor


def script(name, old="", new=""):
    text = (ROOT / f"tests/trial/scripts/{name}.py").read_text(encoding="utf-8")
    assert not old or text.count(old) == 1
    return text.replace(old, new)


def files():
    return {x: x.read_bytes() for x in Path().rglob("*") if x.is_file() and x.stem != "mine"}


def is_cleared(result):
    assert result.returncode == 0 and "No fault found" in result.stdout, result
    return True


def is_accused(result, rung, cause):
    assert result.returncode == 1, result
    (failed,) = [line for line in result.stdout.splitlines() if "  NO" in line]
    assert report.RUNGS[rung].ability in failed, result.stdout
    return trial.names_cause({"said": result.stdout}, cause)


A2C = ["--env", "CartPole-v1", "--rate", "0.01"]


def test_an_old_script_is_cleared_twice_alike_and_its_files_are_untouched():
    Path("work").mkdir()
    for name in ["weights.npy", "work/beside.npy"]:
        Path(name).write_text("a night's training")
    before = files()
    results = [doctor(script("old_reinforce"), file="work/mine.py") for _ in range(2)]
    assert is_cleared(results[0]) and results[0].stdout == results[1].stdout and files() == before


def test_flags_vectors_a_lazy_layer_a_logger_and_a_broadcast_that_changes_no_mean():
    Path("model.pt").write_text("a night's training")
    before = files()
    assert (
        is_cleared(doctor(script("vector_a2c", "errors**2", "errors[:, None]**2"), *A2C))
        and files() == before
    )


def test_keras_with_a_wrong_sign():
    hurry = "from examination import script_ladder as x\nx.SETTLED_LOOKS, x.SETTLED_STEPS = 3, 0\n"
    result = doctor(hurry + script("keras_q", "= rewards + ", "= -rewards + "))
    assert is_accused(result, "Cue", "sign") and not files() and not result.stderr


BUGS = {
    "done": (
        "Conduct",
        "state, done = env.reset(), False",
        "state, done = env.reset(), bool(scores)",
    ),
    "reset": ("Conduct", "while not done:", "while True:"),
    "sign": ("Cue", "weights += ", "weights -= "),
    "reward": ("Cue", "rewards.append(reward)", "rewards.append(0)"),
    "shift": ("Order", "- chance) * state", "- chance) * next_state"),
    "order": ("Order", "returns.insert(0, later)", "returns.append(later)"),
    "bootstrap": ("Delay", "0.95 * later", "0 * later"),
}


@pytest.mark.parametrize("cause", BUGS)
def test_a_bug_in_a_numpy_script(cause):
    rung, *edit = BUGS[cause]
    text = script("old_reinforce", *edit)
    if cause == "order":  # an update for each episode, so that a return stays in its own
        text = text.replace("range(5)", "range(1)").replace("range(60)", "range(300)")
        text = text.replace("- np.mean(returns))", ")").replace("1.5 *", "0.3 *")
    if cause == "reward":
        text = text.replace("range(60)", "range(15)")
    assert is_accused(doctor(text.replace("np.save", "print")), rung, cause)


TORCH_BUGS = {
    "mask": ("Ending", "0.95 * alive * ", "0.95 * "),
    "explore": ("Torch", "actor(obs)).sample()", "actor(obs)).mode"),
    "array": ("Torch", "pi = ", "seen = seen[-1].repeat(64, 1)\n        pi = "),
}


@pytest.mark.parametrize("cause", TORCH_BUGS)
def test_a_bug_in_a_torch_script(cause):
    rung, *edit = TORCH_BUGS[cause]
    text = script("vector_a2c", *edit)
    if cause == "array":  # one environment, whose one tensor is overwritten
        text = script(
            "vector_a2c", "obs = torch.tensor(next_obs)", "obs[:] = torch.tensor(next_obs)"
        )
        text = text.replace("[make] * 8", "[make]").replace("range(8)", "range(32)")
    assert is_accused(doctor(text, *A2C), rung, cause)


def test_a_reward_of_its_own_that_suits_its_task_is_a_note_and_no_clean_bill():
    result = doctor(script("old_reinforce", "rewards.append(reward)", "rewards.append(1)"))
    assert result.returncode == 0 and "a reward of its own" in " ".join(result.stdout.split())
    assert "could not tell" in result.stdout and "No fault found" not in result.stdout


TABLE = """\
for episode in range(3000):
    s, done = env.reset(seed=3)[0], False
    while not done:
        a = env.action_space.sample() if np.random.rand() < 0.3 else q[s].argmax()
        s2, r, done, _, _ = env.step(a)
        q[s, a] += 0.2 * (r + 0.9 * q[s2].max() * (not done) - q[s, a])
        s = s2
"""


def notebook(*cells):
    cells = [{"cell_type": "code", "source": x.splitlines(keepends=True)} for x in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Homework"}, *cells]})


def test_a_notebook_with_magics_a_broken_cell_and_habits_that_are_only_notes():
    Path("table.py").write_text("import numpy as np\nq = np.zeros((16, 4))")
    text = notebook(
        "!pip install gym\n%matplotlib inline\nimport gymnasium as gym, numpy as np",
        "%%bash\nrm table.py",
        "from google.colab import drive\ndrive.mount('x')\nthis is no Python",
        "from table import q\nassert not q.any()\nenv = gym.make('FrozenLake-v0')",
        f"%%time\n{TABLE}",
    )
    before = files()
    result = doctor(text, file="mine.ipynb")
    assert is_cleared(result) and files() == before
    assert "after an episode is truncated" in result.stdout and "the seed 3" in result.stdout


@pytest.mark.parametrize(("name", "status"), [("Taxi", 0), ("Pendulum", 1)])
def test_waiting_for_termination_is_a_fault_only_where_it_never_comes(name, status):
    start = f"import gymnasium as gym, numpy as np\nenv = gym.make('{name}-v0')\n"
    play = TABLE if name == "Taxi" else "while not env.step([0.0])[2]: pass"
    result = doctor(f"{start}q = np.zeros((500, 6))\nenv.reset()\n{play}")
    assert result.returncode == status and "after an episode is truncated" in result.stdout


def test_slow_steps_in_plain_python_are_counted():
    meter = Meter()
    with patch("examination.clock.has_network", lambda: False):
        for step in range(1, 301):
            meter.sample(step)
            for _ in range(2000):
                abs(step)
        meter.step()
    assert meter.seconds == pytest.approx(4096 / 2500 / 1000)


OLD_WAYS = {
    "a wrapper of its own": """
class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2
env = gym.wrappers.Monitor(Halved(gym.make("CartPole-v0").env), "videos", force=True)
""",
    "gym's wrappers": """
env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(gym.make("CartPole-v0"), 200))
env = gym.wrappers.TransformObservation(env, lambda obs: obs.clip(-9, 9))
""",
}


@pytest.mark.parametrize("way", OLD_WAYS)
def test_old_gyms_wrappers(way):
    text = script("old_reinforce", 'env = gym.make("CartPole-v0")', OLD_WAYS[way])
    assert is_cleared(doctor(text))


OWN_ENDING = """\
import gym
env = gym.make("Taxi-v2")
for episode in range(1000):
    env.reset()
    while env.step(env.action_space.sample())[1] != 20:
        pass
"""
PLAY = "import gym\nenv = gym.make('CartPole-v1')\nenv.reset()\nenv.step(0)\n"


@pytest.mark.parametrize(
    "change",
    [
        "open(FILE, 'w').write('x')",
        "open(file=FILE, mode='a').write('x')",
        "import pathlib; pathlib.Path(FILE).write_text('x')",
        "import os; os.remove(FILE)",
        "import os; open('new', 'w').close(); os.replace('new', FILE)",
        "import os, shutil; shutil.rmtree(os.path.dirname(FILE))",
        "import os; os.chdir(os.path.dirname(FILE)); open('model.txt', 'w')",
    ],
)
def test_a_file_named_by_its_whole_path_is_untouched(change):
    (file := Path("model.txt").resolve()).write_text("a night's training")
    result = doctor(f"{PLAY}FILE = {str(file)!r}\n{change}")
    assert file.read_text() == "a night's training" and "No fault found" not in result.stdout


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("work/mine.py", f"{PLAY}1 / 0", 'mine.py", line 5, in <module>\n    1 / 0'),
        ("mine.py", "import gym\ngym.make('Quidditch-v0')", "Quidditch"),
        ("mine.py", "import gym\ngym.make('CarRacing-v0')", "no task with observations like"),
        ("mine.py", "import multiprocessing as m\nm.Process().start()", "other processes"),
        ("mine.py", script("vector_a2c").replace("import torch\n", ""), "required: --env, --rate"),
        ("mine.ipynb", notebook("x = 1", "1 / x\n1 / 0"), 'code cell 2", line 2'),
        ("mine.ipynb", "<html>", "not a notebook"),
        ("mine.py", OWN_ENDING, "a rule of its own"),
    ],
    ids=range(8),
)
def test_a_script_that_cannot_be_examined(file, text, words):
    result = doctor(text, file=file)
    assert result.returncode == 2 and words in result.stderr, result.stderr


@pytest.mark.parametrize("kind", [rungs.Cue, rungs.Order, rungs.Delay, rungs.Ending])
@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCar-v0", "Pendulum-v1", "Taxi-v4"])
def test_a_disguise_fits_the_real_spaces_and_shows_the_better_action(name, kind):
    real = gym.make(name if name in gym.registry else "Taxi-v3")
    space = real.action_space
    ends = [0, space.n - 1] if hasattr(space, "n") else [space.low, space.high]
    env = Disguise(real, kind("discrete" if hasattr(space, "n") else "box"), False, 50, 0)
    env.task.np_random, sides = np.random.default_rng(0), {}
    for _, end in product(range(5), [0, 1]):
        obs, done = env.reset()[0], False
        while not done:
            assert obs in real.observation_space
            key = str(obs)
            obs, _, done, _, _ = env.step(ends[end])
            state, merit = env.task.record.plays[-1]
            if state < kind.choices:
                sides.setdefault(key, set()).add(merit * (2 * end - 1))
    assert sorted({tuple(x) for x in sides.values()}) == [(-1,), (1,)]


def test_a_package_with_no_init_file_is_imported_afresh_in_each_run():
    Path("src/agents").mkdir(parents=True)
    Path("src/__init__.py").touch()
    Path("src/agents/table.py").write_text("import numpy as np\nq = np.zeros((16, 4))")
    start = "import gymnasium as gym, numpy as np\nfrom src.agents.table import q\n"
    assert is_cleared(
        doctor(f"{start}assert not q.any()\nenv = gym.make('FrozenLake-v1')\n{TABLE}")
    )


NO_BACKWARD = """\
import gymnasium as gym, numpy as np, torch
env, network, memory = gym.make("CartPole-v1"), torch.nn.Linear(4, 2), []
optimizer = torch.optim.Adam(network.parameters())
for episode in range(1000):
    obs, done = env.reset()[0], False
    while not done:
        memory.append(obs)
        obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        done = terminated or truncated
        if len(memory) >= 32:
            loss = network(torch.tensor(np.array(memory[-32:]))).mean()
"""


def test_a_loss_that_is_never_used():
    assert is_accused(doctor(NO_BACKWARD), "Torch", "gradient")


LOUD_NOISE = """\
import gymnasium as gym, numpy as np
env = gym.make("Pendulum-v1")
for episode in range(30):
    env.reset()
    for step in range(200):
        env.step(np.clip(20 + np.random.randn(1), -2, 2))
"""


def test_noise_that_holds_every_action_at_a_limit():
    assert is_accused(doctor(LOUD_NOISE), "Cue", "limit")


LONG_WARM_UP = """\
import gymnasium as gym, torch
env = gym.make("CartPole-v1")
while True:
    env.reset()
    while not any(env.step(env.action_space.sample())[2:4]):
        pass
"""


def test_a_warm_up_that_outlasts_the_examination_is_no_fault():
    hurry = "from examination import script_ladder\nscript_ladder.SHARE = 0.03\n"
    result = doctor(hurry + LONG_WARM_UP)
    assert result.returncode == 0 and "doctor could not tell" in result.stdout, result
