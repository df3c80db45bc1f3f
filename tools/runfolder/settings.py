"""The settings that older runs lack, with the values that those runs behaved as having."""

from typing import Any

IMPLIED: dict[str, dict[str, Any]] = {
    "hill_climbing": {"repeats": 1},
    "reinforce": {"normalize": False, "reward_to_go": True, "standardize": False}
    | {"batch_steps": 0, "layers": 2, "eval_actions": "greedy"},
    "ppo": {"layers": 2, "num_envs": 1, "eval_actions": "greedy"},
    "ppo_lbfgs": {"eval_actions": "greedy"},
    "async_reinforce": {"eval_actions": "greedy"},
    "tabular_pg": {"eval_actions": "greedy"},
    "sac": {"eval_actions": "greedy"},
    "cem": {"covariance": "diagonal"},
    "td3": {"n_step": 1},
    "erl": {"layer_norm": False, "learner_episodes": 1, "repeats": 1},
    "cerl": {"layer_norm": False, "learner": "td3", "rounds": 1},
    "merl_rovers": {"actualize": False},
    "minimal/reinforce": {"baseline": "learned", "reward_to_go": True, "standardize": False},
    "minimal/hill_climbing": {"repeats": 1},
    "minimal/ppo": {"entropy_bonus": 0.0},
}
