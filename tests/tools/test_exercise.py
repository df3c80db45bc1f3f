"""The marker runs in this process where it can, since each new one must import a framework."""

import ast
import csv
import re
import sys
from itertools import islice
from pathlib import Path
from unittest.mock import Mock

import exercise
import pytest
from helpers import ROOT, edited, python, source
from marking import judging, marker
from marking.blanks import blank, functions
from marking.hints import EQUATIONS, HINTS
from marking.judging import checks_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # wrong answers divide by 0

# Classic mistakes, as (equation, right text, wrong text). At most one an equation in a round.
MISTAKES = {
    "hill_climbing": [
        [
            ("perturb", "rng.standard_normal(", "rng.random("),
            ("climb", "scores.max() >= score", "scores.max() > score"),
            ("next_sigma", "sigma / 2 if improved", "sigma / 2 if not improved"),
        ]
    ],
    "ars": [
        [
            ("linear_policy", "((obs - mean) / std)", "(obs / std - mean)"),
            ("ars_step", "returns[best].std()", "returns.std()"),
        ],
        [("ars_step", "returns.max(axis=1)", "returns.mean(axis=1)")],
        [("ars_step", "np.ptp(returns[best]) == 0", "False")],
    ],
    "openai_es": [
        [
            ("centred_ranks", " + (np.sum(returns == r) - 1) / 2", ""),
            ("es_gradient", "(plus - minus) * epsilon", "plus * epsilon"),
            ("descent_gradient", "-gradient + l2 * theta", "-gradient - l2 * theta"),
            ("adam_step", "m / (1 - 0.9**t)", "m"),
        ]
    ],
    "reinforce": [
        [
            ("reward_to_go", "reversed(range(len(rewards)))", "range(len(rewards))"),
            ("reinforce_loss", "baselines.detach()", "baselines.detach()[:, None]"),
        ],
        [("reinforce_loss", "baselines.detach()", "baselines")],
    ],
    "ppo": [
        [
            ("gae", "* next_values", "* (1 - truncated) * next_values"),
            ("clipped_loss", "-torch.min(", "-torch.max("),
            ("value_loss", "((values - targets) ** 2)", "((values[:, None] - targets) ** 2)"),
        ],
        [
            ("clipped_loss", "ratios.clamp(1 - clip, 1 + clip)", "ratios.clamp(0.8, 1.2)"),
            ("gae", "weights[t] * advantages[t + 1]", "weights[t] * advantages[t + 1].mean()"),
        ],
        [
            ("gae", "(1 - terminated) * (1 - truncated)", "(1 - terminated)"),
            ("clipped_loss", "torch.min(unclipped, clipped)", "clipped"),
        ],
    ],
    "ddpg_quadcopter": [
        [
            ("n_step_returns", "terminated & (last == t[-1])", "last == t[-1]"),
            ("td_target", "returns + discounts", "returns[:, None] + discounts"),
            ("critic_loss", "(q - targets)", "(q[:, None] - targets)"),
            ("actor_loss", "return -tf.", "return tf."),
            ("polyak", "(1 - tau) * slow + tau * fast", "tau * slow + (1 - tau) * fast"),
            ("ou_step", "rng.standard_normal(x.shape)", "rng.standard_normal()"),
            ("Quadcopter.derivative", "math.hypot(*airspeed) * airspeed", "airspeed**2"),
        ]
    ],
    "erl": [
        [
            ("tournament", "fitness[three].argmax()", "fitness[three].argmin()"),
            ("crossover", "child = deepcopy(a)", "child = a"),
            ("mutate", "w[small].abs() * noise[small]", "noise[small]"),
            ("td_target", "gamma * (1 - terminated)", "gamma"),
        ]
    ],
    "cem": [
        [
            ("select", "np.argsort(-scores)", "np.argsort(scores)"),
            ("refit", "extra_noise**2", "extra_noise"),
        ]
    ],
    "dqn": [
        [
            ("next_value", "return slow_next_q[", "return next_q["),
            ("explore", "rng.random() < epsilon", "rng.random() > epsilon"),
        ]
    ],
    "td3": [
        [("smooth", ".clamp(-0.5, 0.5)", ""), ("next_value", "torch.min(q1, q2)", "(q1 + q2) / 2")]
    ],
}
# Other right answers: another order of random numbers, other networks, losses and defaults, or
# without what is not marked.
ALTERNATIVES = {
    "hill_climbing": [
        (
            "theta + sigma * rng.standard_normal((neighbours, *theta.shape))",
            "np.moveaxis(rng.normal(theta[..., None], sigma, (*theta.shape, neighbours)), -1, 0)",
        )
    ],
    "cem": [("population: int = 20 ", "population: int = 2000 ")],
    "ars": [
        ("np.argsort(-returns.max(axis=1))[:top]", "returns.max(1).argsort()[-top:]"),
        ("if config.normalize:", "if False:"),
    ],
    "openai_es": [("np.tanh(x)", "np.maximum(x, 0)")],
    "ppo": [
        ("nn.Tanh", "nn.ReLU"),
        ("for layer in linears:", "for layer in []:"),
        *[(f"if config.{x}:", "if False:") for x in ["anneal", "scale_rewards", "normalize"]],
    ],
    "dqn": [("nn.ReLU", "nn.Tanh"), ("functional.mse_loss", "functional.smooth_l1_loss")],
    "reinforce": [
        ("    if standardize:", "    if False:"),
        ("choose_baselines(config.baseline,", "choose_baselines('mean',"),
        (
            "    later = 0.0\n",
            "    n = len(rewards)\n"
            "    return np.array([rewards[t:] @ gamma ** np.arange(n - t) for t in range(n)])\n",
        ),
    ],
    "ddpg_quadcopter": [
        ("airspeed = v - self.wind", "airspeed = v"),
        ("x = layers.LayerNormalization(epsilon=1e-5, center=False, scale=False)(x)", "pass"),
    ],
    "erl": [
        ("rng.integers(len(fitness), size=(count, 3))", "rng.choice(len(fitness), (3, count)).T"),
        ("torch.rand(layer.out_features) < 0.5", "torch.randn(layer.out_features) > 0"),
    ],
}


def mark(name, text, training=True, seconds=15):
    Path("mine.py").write_text(text, encoding="utf-8-sig")
    verdicts = marker.verdicts(name, Path("mine.py"), seconds)
    return dict(islice(verdicts, len(EQUATIONS[name]) + training))


def run(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["exercise.py", *words])
    exercise.main()


@pytest.mark.parametrize("name", EQUATIONS)
def test_an_exercise_lacks_the_equations_and_nothing_else(name):
    original = source(name)
    answers = dict(functions(original))
    numbered = {x for x in answers if (ast.get_docstring(answers[x]) or "").startswith("Eq. (")}
    numbered -= {"refit_full", "perturb_full"}  # CEM's optional variant
    assert set(EQUATIONS[name]) == numbered == {x.equation for x in checks_of(name).values()}
    for hints in [EQUATIONS[name], EQUATIONS[name] | HINTS[name]]:
        text = blank(original, hints)
        tree, restored = ast.parse(text), []
        for owner in [tree, *(x for x in tree.body if isinstance(x, ast.ClassDef))]:
            for node in owner.body:
                if isinstance(node, ast.FunctionDef) and "NotImplementedError" in ast.unparse(node):
                    restored.append(f"{getattr(owner, 'name', '')}.{node.name}".lstrip("."))
                    assert len(node.body) == 1 + bool(ast.get_docstring(node))
                    node.body = answers[restored[-1]].body
        assert sorted(restored) == sorted(hints)
        assert ast.dump(tree) == ast.dump(ast.parse(original))
        assert all(f"# {x.splitlines()[-1].strip()}" in text for x in hints.values() if x)


@pytest.mark.parametrize("name", EQUATIONS)
def test_each_name_in_a_hint_is_in_the_script(name):
    hints, text = " ".join((EQUATIONS[name] | HINTS[name]).values()), source(name)
    for word in re.findall(r"(?:config|policy|self|learner)\.\w+|\b[a-z]+_\w+", hints):
        assert re.search(rf"\b{word.rpartition('.')[2]}\b", text), word


@pytest.mark.parametrize("name", EQUATIONS)
def test_right_answers_pass_without_the_utils_section(name):
    text = source(name, ALTERNATIVES.get(name, [])).partition("# --- utils: begin")[0]
    assert mark(name, text) == dict.fromkeys([*EQUATIONS[name], "training"], "right")


@pytest.mark.parametrize("name", ["ars", "ppo", "td3"])
def test_a_right_answer_to_the_last_releases_exercise_keeps_full_marks(name, monkeypatch):
    # Its loop is the one that the test above trains on every task, so here the first is enough.
    monkeypatch.setitem(marker.TRIALS, name, marker.TRIALS[name][:1])
    text = (ROOT / f"tests/stored/scripts/{name}.py.txt").read_text(encoding="utf-8")
    assert mark(name, text) == dict.fromkeys([*EQUATIONS[name], "training"], "right")


@pytest.mark.parametrize(("name", "edits"), [(x, edits) for x in MISTAKES for edits in MISTAKES[x]])
def test_classic_mistakes_fail_and_do_not_spread(name, edits):
    verdicts = mark(name, source(name, edits), training=name == "hill_climbing")
    wrong = {equation: text for equation, text in verdicts.items() if text != "right"}
    assert set(wrong) == {edit[0] for edit in edits}, wrong
    assert all(re.search("(?s)^wrong.*input:.*expected:.*got:", text) for text in wrong.values())


def test_a_fresh_exercise_is_unwritten_and_never_overwritten(monkeypatch, capsys):
    run(monkeypatch, "extras/cem.py", "--out", "my_cem.py")
    assert 'cem --check "my_cem.py"' in capsys.readouterr().out
    verdicts = mark("cem", Path("my_cem.py").read_text(encoding="utf-8"))
    assert verdicts.pop("training").startswith("not tried")
    assert set(verdicts.values()) == {"not written yet"}
    Path("my_cem.py").write_text("my work")
    with pytest.raises(SystemExit, match="exists"):
        run(monkeypatch, "cem", "--out", "my_cem.py")
    assert Path("my_cem.py").read_text() == "my work"


def test_a_whole_exercise_lacks_train_too(monkeypatch, capsys):
    run(monkeypatch, "ars", "--whole", "--out", "my_ars.py")
    assert "ars_step, train" in capsys.readouterr().out
    answers = source("ars").partition("def train(")[0]
    text = answers + "def train(" + Path("my_ars.py").read_text("utf-8").partition("def train(")[2]
    assert mark("ars", text)["training"] == "not written yet"


def test_a_script_without_a_lesson_has_no_exercise(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="^2$"):
        run(monkeypatch, "sac", "--out", "mine.py")
    said = capsys.readouterr().err
    assert re.search("invalid choice: 'sac'.*hill_climbing", said) and not Path("mine.py").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\ndef f(:", "line 2"),
        ("exit(0)", "SystemExit"),
        (source("cem"), "Check it as cem"),
        (source("hill_climbing") + "main()", "starts to train as soon as it is imported"),
    ],
    ids=range(4),
)
def test_a_file_that_is_not_marked(text, cause):
    with pytest.raises(SystemExit, match=cause):
        mark("hill_climbing", text)


def test_a_file_whose_pool_trains_at_import_is_told_so():
    with pytest.raises(SystemExit, match="starts to train as soon as it is imported"):
        mark("ars", source("ars") + "run(Config('CartPole-v1', pool='process', workers=2))")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("cem", "theta, sigma = refit(elite,", "_, sigma = refit(elite,", "better action"),
        ("cem", "seed=int(seed)", "seed=0", "environment properly.*episodes from the seed 0"),
        ("ars", "not (terminated or truncated)", "not terminated", "properly.*is truncated"),
        ("ars", "not (terminated or truncated)", "not truncated", "properly.*mine.py, line"),
        ("ars", "yield row, policy", "yield from ()", "got: nothing"),
        ("cem", "not (terminated or truncated):", "env.reset():", "steps and no row"),
        # A tiny task forgives these, and the marker names their line.
        ("ppo", "optimizer.zero_grad()", "pass", "piled up.*mine.py, line"),
        ("ppo", "critic(obs[i])", "critic(obs[i])[:, None]", "broadcast.*mine.py, line"),
        ("reinforce", "critic_optimizer.step()", "pass", "never took a step.*mine.py, line"),
        ("ddpg_quadcopter", "layers.Reshape([])(", "(", "broadcast.*mine.py, line"),
    ],
)
def test_a_fault_outside_the_equations_costs_the_training_mark(name, old, new, words):
    verdicts = mark(name, source(name, [(old, new)]))
    assert re.search(f"(?s)^wrong.*{words}", verdicts.pop("training"))
    assert set(verdicts.values()) == {"right"}


def test_feedback_sets_a_call_beside_its_own_expected_value():
    edits = [
        ("(1 - tau) * slow + tau * fast", "slow.mul_(tau).add_((1 - tau) * fast)"),
        ("rng.random() < epsilon", "rng.random() > epsilon"),
    ]
    verdicts = mark("dqn", source("dqn", edits), training=False)
    call = r"input: polyak\(array\(\[ 4., -1.\].*\[1., 1.\].*, 0.1\)"
    assert re.search(rf"{call}\s+expected: \[ 3.7 -0.8\]", verdicts["polyak"])
    assert "input: 5,000 equal calls, judged together. The last was explore(" in verdicts["explore"]


@pytest.mark.parametrize("name", EQUATIONS)
def test_a_check_that_judges_calls_together_says_so(name, monkeypatch):
    script, events = edited(name), []
    monkeypatch.setattr(judging, "holds", lambda *_: events.append("judged"))
    for title, check in checks_of(name).items():
        if not check.calls:
            answer = getattr(script, check.equation)
            with monkeypatch.context() as patches:
                watched = Mock(side_effect=lambda *x, f=answer: events.append("called") or f(*x))
                patches.setattr(script, check.equation, watched)
                check.run(script)
            assert "called" in events and "called called" not in " ".join(events), title
            events.clear()


def test_a_loop_that_swallows_the_interrupt_is_stopped():
    loop = "while True:\n    try:\n        time.sleep(9)\n    except BaseException:\n        pass\n"
    Path("mine.py").write_text(f"import time\n{loop}")
    report, trouble, passed = exercise.check("cem", "mine.py", 1)
    assert "did not finish" in trouble and not report and not passed


def test_an_answer_that_only_overflows_is_told_so():
    answer = "    powers = gamma ** np.arange(len(rewards))\n"
    answer += "    return (rewards * powers)[::-1].cumsum()[::-1] / powers\n"
    edit = ("    later = 0.0\n", answer)
    verdicts = mark("reinforce", source("reinforce", [edit]), training=False)
    assert verdicts["reward_to_go"].startswith("wrong only on extreme numbers")


def test_a_class_gets_a_row_each_whatever_the_others_do():
    body = "    return theta + sigma"
    stdout = "import io, sys; sys.stdout.reconfigure(encoding='utf-8')\n"
    stdout += "sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('climb: wrong θ')\n"
    files = {
        "=crash.py": (body, "    __import__('os')._exit(0)\n" + body),
        "sleep.py": (body, "    __import__('time').sleep(999)\n" + body),
        "loop.py": ("import json\n", "while True: pass\n"),
        "Zoë, good.py": ("import warnings\n", "import warnings\n" + stdout),
    }
    for file, edit in files.items():
        Path(file).write_text(source("hill_climbing", [edit]), encoding="utf-8")
    command = ROOT / "tools/exercise.py", "hill_climbing", "--timeout", "2", "--csv", "a.csv"
    result = python(*command, "--check", *files, "missing.py")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "endless loop" in result.stdout and "4 of 4 right" in result.stdout
    sheet = Path("a.csv").read_bytes()
    rows = list(csv.DictReader(sheet.decode("utf-8-sig").splitlines()))
    assert sheet.startswith(b"\xef\xbb\xbf") and {row["out_of"] for row in rows} == {"4"}
    assert [(row["file"], row["right"], row["perturb"]) for row in rows] == [
        ("'=crash.py", "0", "not checked"),
        ("sleep.py", "3", "wrong"),
        ("loop.py", "0", "not checked"),
        ("Zoë, good.py", "4", "right"),
        ("missing.py", "0", "not checked"),
    ]
    assert [row["note"] != "" for row in rows] == [True, False, True, False, True]
    assert "endless loop" in rows[2]["note"]
    assert "exists" in python(*command, "--check", "sleep.py").stderr
    assert Path("a.csv").read_bytes() == sheet


def test_marking_needs_nothing_from_the_test_suite_and_finds_the_students_own_modules():
    Path("sitecustomize.py").write_text(
        "import sys; sys.modules.update(pytest=None, hypothesis=None)"
    )
    Path("compare.py").write_text("MINE = True")  # tools/ has one too
    Path("mine.py").write_text("from compare import MINE\n" + source("cem"), encoding="utf-8")
    result = python(
        ROOT / "tools/exercise.py", "--check", "mine.py", "cem", env={"PYTHONPATH": "."}
    )
    assert result.returncode == 0 and "4 of 4 right" in result.stdout, result.stderr
