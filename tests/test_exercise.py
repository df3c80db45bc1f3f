import ast
import re
from pathlib import Path

import exercise
import pytest
from helpers import ROOT, SCRIPTS, python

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
        ("np.linalg.lstsq(features, returns, rcond=1e-5)[0]", "np.linalg.pinv(features) @ returns")
    ],
    "erl": [
        ("rng.integers(len(fitness), size=(count, 3))", "rng.choice(len(fitness), (3, count)).T"),
        ("rng.integers(int(share * theta.size) + 1)", "int(share * theta.size)"),
        ("rng.random(neurons.max() + 1) < 0.5", "rng.integers(2, size=neurons.max() + 1) == 1"),
    ],
}


def source(name, edits=()):
    text = (ROOT / f"{name}.py").read_text(encoding="utf-8")
    for *_, old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def check(name, text, *flags, encoding="utf-8"):
    Path("mine.py").write_text(text, encoding=encoding)
    result = python(ROOT / "tools/exercise.py", name, "--check", "mine.py", *flags)
    assert "Traceback" not in result.stderr
    return result, dict(re.findall(r"^([\w.]+): (.*)$", result.stdout, re.MULTILINE))


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_exercise_lacks_the_equations_and_nothing_else(name):
    original, blank = source(name), exercise.blank(source(name))
    answers, tests = dict(exercise.equations(original)), source(f"tests/test_{name}")
    assert set(answers) == set(re.findall(r'@equation\("(.+)"\)', tests))
    tree = ast.parse(blank)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and "NotImplementedError" in ast.unparse(node):
            (answer,) = [x for x in answers.values() if x.name == node.name]
            assert len(node.body) == 2
            node.body[1:] = answer.body[1:]
    assert ast.dump(tree) == ast.dump(ast.parse(original))
    assert blank.count("raise NotImplementedError") == len(answers)


@pytest.mark.parametrize("name", SCRIPTS)
def test_right_answers_pass(name):
    result, verdicts = check(name, source(name, ALTERNATIVES.get(name, [])), encoding="utf-8-sig")
    assert result.returncode == 0 and set(verdicts.values()) == {"right"}, result.stdout


@pytest.mark.parametrize(("name", "edits"), [(x, edits) for x in MISTAKES for edits in MISTAKES[x]])
def test_classic_mistakes_fail_and_do_not_spread(name, edits):
    result, verdicts = check(name, source(name, edits))
    wrong = {equation for equation, verdict in verdicts.items() if verdict != "right"}
    assert result.returncode == 1 and wrong == {edit[0] for edit in edits}, result.stdout
    assert all(result.stdout.count(word) == len(edits) for word in ["input:", "expected:", "got:"])


def test_a_fresh_exercise_is_unwritten_and_never_overwritten():
    command = ROOT / "tools/exercise.py", "ars", "--out", "my_ars.py"
    assert python(*command).returncode == 0
    result, verdicts = check("ars", Path("my_ars.py").read_text(encoding="utf-8"))
    assert result.returncode == 1 and set(verdicts.values()) == {"not written yet"}
    Path("my_ars.py").write_text("my work")
    assert "exists" in python(*command).stderr and Path("my_ars.py").read_text() == "my work"


def test_an_endless_loop_is_reported_and_the_rest_are_marked():
    loop = [("    weights = theta / std", "    while True: pass\n    weights = theta / std")]
    result, verdicts = check("ars", source("ars", loop), "--timeout", "3")
    assert verdicts == {"linear_policy": "wrong", "ars_step": "right"}
    assert "endless loop" in result.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x = 1\ndef f(:", "line 2"), ("while True: pass", "endless loop"), ("exit(0)", "SystemExit")],
)
def test_a_file_that_does_not_load(text, cause):
    result, _ = check("hill_climbing", text, "--timeout", "0.5")
    assert result.returncode == 1 and cause in result.stderr
