import ast
import csv
import re
from pathlib import Path

import exercise
import pytest
from helpers import ROOT, SCRIPTS, python, source
from hints import HINTS

# Classic mistakes, as (equation, right text, wrong text). At most one an equation in a round.
MISTAKES = {
    "hill_climbing": [
        [
            ("perturb", "rng.standard_normal(", "rng.random("),
            ("discounted_return", "np.arange(len(rewards))", "np.arange(len(rewards))[::-1]"),
            ("climb", "scores.max() >= score", "scores.max() > score"),
            ("next_sigma", "sigma / 2 if improved", "sigma / 2 if not improved"),
        ]
    ],
    "ars": [
        [
            ("linear_policy", "weights @ obs - offset", "theta @ (obs / std - mean)"),
            ("ars_step", "returns[best].std()", "returns.std()"),
        ],
        [("ars_step", "returns.max(axis=1)", "returns.mean(axis=1)")],
        [("ars_step", "if spread == 0:", "if False:")],
    ],
    "openai_es": [
        [
            ("centred_ranks", "(first + past_last - 1) / 2", "first"),
            ("z_scores", "np.ptp(returns) == 0", "False"),
            ("es_gradient", "(plus - minus) * noise", "plus * noise"),
            ("descent_gradient", "-gradient + l2 * theta", "-gradient - l2 * theta"),
            ("adam_step", "m / (1 - 0.9**t)", "m"),
        ]
    ],
    "reinforce": [
        [
            ("log_prob", "- log_std - 0.5", "- log_std.detach() - 0.5"),
            ("reward_to_go", "reversed(range(len(rewards)))", "range(len(rewards))"),
            ("reinforce_loss", "baselines.detach()", "baselines.detach()[:, None]"),
            ("baseline_features", "obs.clip(-10, 10)", "obs"),
        ],
        [("reinforce_loss", "baselines.detach()", "baselines")],
    ],
    "ppo": [
        [
            ("gae", "where(batch.terminated,", "where(batch.terminated | batch.truncated,"),
            ("clipped_loss", "-torch.min(", "-torch.max("),
            ("penalised_loss", "beta * kl -", "beta * kl.detach() -"),
            ("next_beta", "return beta / 2", "return beta * 2"),
            ("log_prob", "* actions).sum(-1)", "* actions).sum(-1).detach()"),
            (
                "kl_divergence",
                "0.5 * distance - 0.5).sum(-1)",
                "0.5 * distance - 0.5).detach().sum(-1)",
            ),
        ],
        [
            ("clipped_loss", "ratios.clamp(1 - clip, 1 + clip)", "ratios.clamp(0.8, 1.2)"),
            (
                "next_beta",
                "    if kl < target / 1.5:",
                "    target = 0.01\n    if kl < target / 1.5:",
            ),
        ],
        [
            ("gae", "~(batch.terminated | batch.truncated)", "~batch.terminated"),
            ("clipped_loss", "torch.min(ratios * advantages, ratios", "(ratios"),
            ("kl_divergence", "(old.softmax(-1) *", "(new.softmax(-1) *"),
        ],
    ],
    "ddpg_quadcopter": [
        [
            ("n_step_returns", "terminated & (last == t[-1])", "last == t[-1]"),
            ("td_target", "returns + discounts", "returns[:, None] + discounts"),
            ("critic_loss", "(q - targets)", "(q[:, None] - targets)"),
            ("actor_loss", "return -tensorflow()", "return tensorflow()"),
            ("polyak", "(1 - tau) * slow + tau * fast", "tau * slow + (1 - tau) * fast"),
            ("ou_step", "rng.standard_normal(x.shape)", "rng.standard_normal()"),
            ("Quadcopter.derivative", "math.hypot(*v) * v", "v**2"),
        ]
    ],
    "minimal/ppo": [
        [
            (
                "gae",
                "(1 - terminated) * next_values",
                "(1 - terminated) * (1 - truncated) * next_values",
            ),
            ("value_loss", "((values - targets) ** 2)", "((values[:, None] - targets) ** 2)"),
        ]
    ],
    "minimal/erl": [
        [
            ("crossover", "child = deepcopy(a)", "child = a"),
            ("mutate", "w.abs() * noise", "noise"),
            ("td_target", "gamma * (1 - terminated)", "gamma"),
        ]
    ],
    "minimal/extras/dqn": [
        [
            ("next_value", "return slow_next_q[", "return next_q["),
            ("explore", "rng.random() < epsilon", "rng.random() > epsilon"),
        ]
    ],
    "erl": [
        [
            ("tournament", ".argmax(axis=1)", ".argmin(axis=1)"),
            ("crossover", "from_a[neurons]", "rng.random(len(a)) < 0.5"),
            ("mutate", "w + 0.1 * abs(w) * noise", "w + 0.1 * abs(w * noise)"),
            (
                "evolve",
                "*population[elites],",
                "*[mutate(x, 0.1, rng) for x in population[elites]],",
            ),
            ("migrate", "[*population[:-1], migrant]", "[migrant, *population[1:]]"),
            ("td_target", "amin(0)", "mean(0)"),
        ]
    ],
}
# Other right answers, some of which draw their random numbers in another order.
ALTERNATIVES = {
    "hill_climbing": [
        (
            "theta + sigma * rng.standard_normal((neighbours, *theta.shape))",
            "np.moveaxis(rng.normal(theta[..., None], sigma, (*theta.shape, neighbours)), -1, 0)",
        )
    ],
    "ars": [
        ('np.argsort(-returns.max(axis=1), kind="stable")[:top]', "returns.max(1).argsort()[-top:]")
    ],
    "reinforce": [
        ("np.linalg.lstsq(features, returns, rcond=1e-5)[0]", "np.linalg.pinv(features) @ returns"),
        (
            "    returns, later = np.zeros(len(rewards)), 0.0\n",
            "    n = len(rewards)\n"
            "    return [sum(gamma**k * rewards[t + k] for k in range(n - t)) for t in range(n)]\n",
        ),
    ],
    "erl": [
        ("rng.integers(len(fitness), size=(count, 3))", "rng.choice(len(fitness), (3, count)).T"),
        ("rng.integers(int(share * theta.size) + 1)", "int(share * theta.size)"),
        ("rng.random(neurons.max() + 1) < 0.5", "rng.integers(2, size=neurons.max() + 1) == 1"),
    ],
}


FORMS = [*SCRIPTS, *(f"minimal/{name}" for name in SCRIPTS)]
FORMS += [f"minimal/extras/{name}" for name in ["cem", "dqn", "td3"]]


def check(name, text, *flags, encoding="utf-8"):
    Path("mine.py").write_text(text, encoding=encoding)
    result = python(ROOT / "tools/exercise.py", name, "--check", "mine.py", *flags)
    assert "Traceback" not in result.stderr
    return result, dict(re.findall(r"^([\w.]+): (.*)$", result.stdout, re.MULTILINE))


@pytest.mark.parametrize("name", FORMS)
def test_an_exercise_lacks_the_equations_and_nothing_else(name):
    original, stem = source(name), Path(name).name
    answers, kind = dict(exercise.functions(original)), "full" if name == stem else "short"
    names = list(dict(exercise.equations(original)))
    tests = source(f"tests/{'extras/' * ('extras' in name)}test_{stem}")
    tested = re.findall(rf'@equation\("(.+?)"(?:, only="{kind}")?\)', tests)
    assert set(names) <= set(tested)
    for hints in [{}, HINTS[stem]][: 1 + (kind == "short")]:
        blank = exercise.blank(original, hints)
        tree, restored = ast.parse(blank), []
        for owner in [tree, *(x for x in tree.body if isinstance(x, ast.ClassDef))]:
            for node in owner.body:
                if isinstance(node, ast.FunctionDef) and "NotImplementedError" in ast.unparse(node):
                    restored.append(f"{getattr(owner, 'name', '')}.{node.name}".lstrip("."))
                    assert len(node.body) == 1 + bool(ast.get_docstring(node))
                    node.body = answers[restored[-1]].body
        assert sorted(restored) == sorted([*names, *hints])
        assert ast.dump(tree) == ast.dump(ast.parse(original))
        assert all(f"# {hint.splitlines()[-1].strip()}" in blank for hint in hints.values())


# A form with classic mistakes has its other answers and its training marked right in that test.
@pytest.mark.parametrize("name", [x for x in FORMS if x in ALTERNATIVES or x not in MISTAKES])
def test_right_answers_pass(name):
    result, verdicts = check(name, source(name, ALTERNATIVES.get(name, [])), encoding="utf-8-sig")
    assert result.returncode == 0 and set(verdicts.values()) == {"right"}, result.stdout


@pytest.mark.parametrize(("name", "edits"), [(x, edits) for x in MISTAKES for edits in MISTAKES[x]])
def test_classic_mistakes_fail_and_do_not_spread(name, edits):
    result, verdicts = check(name, source(name, edits))
    wrong = {equation for equation, verdict in verdicts.items() if verdict.startswith("wrong")}
    assert f"{len(verdicts) - len(edits)} of {len(verdicts)} right" in result.stdout
    assert result.returncode == 1 and wrong == {edit[0] for edit in edits}, result.stdout
    assert all(result.stdout.count(word) == len(edits) for word in ["input:", "expected:", "got:"])


def test_a_fresh_exercise_is_unwritten_and_never_overwritten():
    command = ROOT / "tools/exercise.py", "ars", "--out", "my_ars.py"
    assert python(*command).returncode == 0
    result, verdicts = check("ars", Path("my_ars.py").read_text(encoding="utf-8"))
    assert verdicts.pop("training").startswith("not tried") and "0 of 3 right" in result.stdout
    assert result.returncode == 1 and set(verdicts.values()) == {"not written yet"}
    Path("my_ars.py").write_text("my work")
    assert "exists" in python(*command).stderr and Path("my_ars.py").read_text() == "my work"


def test_an_endless_loop_is_reported_and_the_rest_are_marked():
    loop = [("    weights = theta / std", "    while True: pass\n    weights = theta / std")]
    result, verdicts = check("ars", source("ars", loop), "--timeout", "3")
    assert (verdicts["linear_policy"], verdicts["ars_step"]) == ("wrong", "right")
    assert "endless loop" in result.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x = 1\ndef f(:", "line 2"), ("while True: pass", "endless loop"), ("exit(0)", "SystemExit")],
)
def test_a_file_that_does_not_load(text, cause):
    result, _ = check("hill_climbing", text, "--timeout", "0.5")
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("minimal/extras/cem", "config.elites), config.extra_noise", "config.population), 0"),
        ("minimal/ars", "theta = theta + ars_step", "theta = theta - ars_step"),
    ],
)
def test_right_equations_in_a_file_that_does_not_learn(name, old, new):
    result, verdicts = check(name, source(name, [(old, new)]))
    assert verdicts.pop("training") == "wrong" and set(verdicts.values()) == {"right"}
    assert result.returncode == 1 and "toy task" in result.stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("minimal/ppo", "optimizer.zero_grad()", "pass", "piled up"),
        ("minimal/ppo", "critic(obs[i]).squeeze(1)", "critic(obs[i])", "broadcast"),
        ("minimal/reinforce", "critic_optimizer.step()", "pass", "never took a step"),
        ("minimal/ddpg_quadcopter", "layers.Reshape([])(", "(", "broadcast"),
    ],
)
def test_a_bad_habit_that_a_toy_task_forgives_costs_the_training_mark(name, old, new, words):
    result, verdicts = check(name, source(name, [(old, new)]))
    assert verdicts.pop("training") == "wrong" and set(verdicts.values()) == {"right"}
    assert words in result.stdout and "mine.py, line" in result.stdout


def test_a_file_may_set_up_its_own_stdout():
    lines = "import io, sys\nsys.stdout.reconfigure(encoding='utf-8')\n"
    lines += "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint('θ', sys.stdout.isatty())\n"
    result, _ = check("minimal/ars", lines + source("minimal/ars"))
    assert result.returncode == 0 and "3 of 3 right" in result.stdout


@pytest.mark.parametrize("name", ["ars", "minimal/ars"])
def test_a_file_that_trains_at_import_is_told_so(name):
    result, _ = check(name, source(name, [('if __name__ == "__main__":', "if True:")]))
    assert result.returncode == 1 and "starts to train as soon as it is imported" in result.stderr


def test_an_answer_that_only_overflows_is_told_so():
    edit = ("(outputs.log_softmax(-1) * actions)", "(outputs.softmax(-1).log() * actions)")
    result, verdicts = check("reinforce", source("reinforce", [edit]))
    assert verdicts["log_prob"] == "wrong only on extreme numbers" and result.returncode == 1
    assert verdicts["training"] == "right"


def test_a_whole_exercise_and_the_wrong_form():
    command = ROOT / "tools/exercise.py", "minimal/ars", "--whole", "--out", "my_ars.py"
    assert "ars_step, train" in python(*command).stdout
    answers = source("minimal/ars").partition("def train(")[0]
    text = answers + "def train(" + Path("my_ars.py").read_text("utf-8").partition("def train(")[2]
    assert check("minimal/ars", text)[1]["training"] == "not written yet"
    assert "Check it as minimal/ars" in check("ars", text)[0].stderr
    assert "minimal/ars" in python(command[0], "ars", *command[2:]).stderr


def test_a_class_gets_a_row_each_whatever_the_others_do():
    body = "    return theta + sigma"
    files = {
        "=crash.py": (body, "    __import__('os')._exit(0)\n" + body),
        "hang.py": (body, "    __import__('time').sleep(999)\n" + body),
        "syntax.py": ("def climb(", "def climb(("),
        "Zoë, good.py": ("import numpy as np", "import numpy as np; print('climb: wrong')"),
    }
    for file, edit in files.items():
        Path(file).write_text(source("minimal/hill_climbing", [edit]), encoding="utf-8")
    command = (
        ROOT / "tools/exercise.py",
        "minimal/hill_climbing",
        "--timeout",
        "3",
        "--csv",
        "a.csv",
    )
    assert python(*command, "--check", *files, "missing.py").returncode == 1
    sheet = Path("a.csv").read_bytes()
    rows = list(csv.DictReader(sheet.decode("utf-8-sig").splitlines()))
    assert sheet.startswith(b"\xef\xbb\xbf") and {row["out_of"] for row in rows} == {"4"}
    assert [(row["file"], row["right"], row["perturb"]) for row in rows] == [
        ("'=crash.py", "0", "not checked"),
        ("hang.py", "3", "wrong"),
        ("syntax.py", "0", "not checked"),
        ("Zoë, good.py", "4", "right"),
        ("missing.py", "0", "not checked"),
    ]
    assert [row["note"] != "" for row in rows] == [True, False, True, False, True]
    assert "exists" in python(*command, "--check", "hang.py").stderr
    assert Path("a.csv").read_bytes() == sheet
