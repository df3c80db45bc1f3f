"""Settings under which each script makes several updates within a few hundred steps."""

from dataclasses import fields

import toy_envs
from helpers import PATHS

NUMPY = "hill_climbing ars openai_es cem tabular_pg dvd_es me_es multipoint swarm_consensus".split()
BOX_ONLY = ["ddpg_quadcopter", "erl", "td3", "sac", "cerl"]
DISCRETE_ONLY = ["dqn", "ars_dqn"]
# The extras that cannot play the toy tasks, and what they play in their place.
OWN_TASKS = {
    "tabular_pg": dict(env="FrozenLake-v1", env_kwargs='{"desc": ["SFG"]}', batch_episodes=4),
    "merl_rovers": dict(env="Rovers-v0", population=3, repeats=1, updates_per_step=0.02, steps=400),
    "swarm_consensus": dict(env="Consensus-v0", agents=4, generations=1),
    "self_play": dict(env="Kuhn-v0", batch_episodes=30, updates=2),
}
ANY_TASK = [name for name in PATHS if name not in OWN_TASKS]
SMALL = dict(workers=1, pool="thread", epochs=2, warmup=30, hidden=8, minibatch=16, pairs=4)
SMALL |= dict(steps=120, eval_episodes=2, buffer_size=1000)
OWN = {
    "ppo": dict(batch_steps=50, num_envs=1),
    "cem": dict(population=8),
    "erl": dict(population=4),
    "td3": dict(update_every=4),
    "ppo_lbfgs": dict(batch_episodes=8, lbfgs_steps=3),
    "cerl": dict(gammas=(0.9, 0.99), slots=2, population=4, elites=1, updates_per_step=0.05),
    "ars_dqn": dict(directions=2, top=1, updates_per_step=0.05),
    "async_reinforce": dict(batch_episodes=4),
    "sac": dict(updates_per_step=0.2),
    "dvd_es": dict(population=2),
    "me_es": dict(descriptor=(0,), offers=1, repeats=1),
} | OWN_TASKS


def task_for(script):
    return toy_envs.Pick if script.NAME in DISCRETE_ONLY else toy_envs.Aim


def quick(script, env=None, **options):
    names = {field.name for field in fields(script.Config)}
    settings = SMALL | {"env": env or f"toy_envs:{task_for(script).__name__}-v0"}
    settings = {
        name: x for name, x in (settings | OWN.get(script.NAME, {})).items() if name in names
    }
    return script.preset(**settings | options)


def history(script, env, config):
    """Every row, and every policy."""
    return tuple(zip(*script.train(env, config)))


def last_policy(script, env, **options):
    return history(script, env, quick(script, **options))[1][-1]
