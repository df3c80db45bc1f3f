"""A student's edit does what it seems to."""

import numpy as np
import pytest
from helpers import edited
from quick import last_policy, quick, task_for

pytestmark = pytest.mark.usefixtures("no_pictures")
DEEPER = "[config.hidden, config.hidden]", "[config.hidden, 5, config.hidden]"
EDITS = {
    "openai_es": [("np.tanh(x)", "np.maximum(x, 0)"), ("hidden, config.hidden,", "hidden,")],
    "reinforce": [("nn.Tanh()", "nn.ReLU()"), ("nn.Tanh()", "nn.Tanh(), nn.Linear(width, width)")],
    "ppo": [("nn.Tanh()", "nn.ReLU()"), ("] * config.layers", "]")],
    "dqn": [("nn.ReLU()", "nn.Tanh()"), ("] * config.layers", "]")],
    "td3": [("nn.ReLU()", "nn.Tanh()"), DEEPER],
    "erl": [("nn.ReLU()", "nn.Tanh()"), DEEPER],
    "ddpg_quadcopter": [('"relu"', '"tanh"'), ("range(2)", "range(1)")],
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_network_trains_acts_saves_and_loads(name):
    shipped = edited(name)
    task = task_for(shipped)
    points = np.random.default_rng(0).uniform(-1, 1, (200, 2)).astype(np.float32)
    before = last_policy(shipped, task())
    for edits in [EDITS[name]] if "ddpg" in name else [[edit] for edit in EDITS[name]]:
        script = edited(name, *edits)
        config = quick(script, eval_every=10**6, goal=np.inf)
        policy = last_policy(script, task())
        actions = [policy(obs) for obs in points]
        assert not np.array_equal(actions, [before(obs) for obs in points])
        loaded = script.make_policy(task(), config, policy.state())
        np.testing.assert_equal([loaded(obs) for obs in points], actions)


def test_a_new_setting_may_be_zero_or_negative_if_its_default_is():
    new = "    log_std_init: float = -0.5\n    delay: int = 0\n    cap: float = np.inf\n"
    script = edited("ars", ("    out: str | None", new + "    out: str | None"))
    assert (script.run(quick(script)) / "score.json").exists()
    assert script.Config(log_std_init=-3.0, delay=2, cap=5.0).log_std_init == -3


@pytest.mark.parametrize("name", ["hill_climbing", "ars", "openai_es", "cem"])
def test_a_new_field_of_the_policy_lasts_and_is_saved(name):
    field = "    episodes: int = 0\n", "    episodes: int = 0\n    mine: int = 0\n"
    script = edited(name, field, ("episodes=episodes", "episodes=episodes, mine=policy.mine + 1"))
    rows = list(script.train(task_for(script)(), quick(script)))
    assert rows[-1][1].state()["mine"] == len(rows) > 1


def test_a_field_that_would_overwrite_the_best_policy_is_refused():
    script = edited(
        "ars", ("    episodes: int = 0\n", "    episodes: int = 0\n    best_theta: int = 0\n")
    )
    with pytest.raises(ValueError, match="rename Policy's best_ field"):
        script.run(quick(script))
