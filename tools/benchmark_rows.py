"""What the benchmark trains: a row for each line of the table in docs/results.md."""

import math
import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    script: str
    env: str
    seeds: int  # how many, from the first of the row's block: see seed_blocks.py
    steps: int  # the budget
    threshold: float  # the score that counts as solved
    goal: float = math.inf  # an evaluation this high ends a run early
    extra: str = ""  # flags beyond the preset
    column: str = "return"  # what a short script is scored by: its last policy, or a logged column

    @property
    def short(self) -> bool:
        return self.script.startswith("minimal/")

    @property
    def flags(self) -> list[str]:
        limits = ["--steps", str(self.steps)] + [f"--goal={self.goal}"] * (not self.short)
        return ["--env", self.env, *shlex.split(self.extra), *limits]


K, M = 1000, 1_000_000
CARTPOLE, PENDULUM, ACROBOT = "CartPole-v1", "Pendulum-v1", "Acrobot-v1"
SWIMMER, HOPPER, CHEETAH = "Swimmer-v4", "Hopper-v4", "HalfCheetah-v4"
INVERTED, CAR = "InvertedPendulum-v4", "MountainCarContinuous-v0"
HOVER, TAKEOFF = "Quadcopter-v0", "QuadcopterTakeoff-v0"
LAKE, WALL, CUP, ROVERS = "FrozenLake-v1", "Wall-v0", "Cup-v0", "Rovers-v0"
SPARSE_EVALUATION = "--eval-every 20000 --eval-episodes 1"  # for a row whose task has no preset
LANDER, THROTTLE = "LunarLander-v3", "LunarLanderContinuous-v3"
ARS_DQN, SELF_PLAY = "minimal/extras/ars_dqn", "minimal/extras/self_play"
MULTIPOINT = "minimal/extras/multipoint"
_CEM, _DQN, _TD3 = (f"minimal/extras/{name}" for name in ["cem", "dqn", "td3"])

ROWS = {
    "short-hill": Row("minimal/hill_climbing", CARTPOLE, 10, 500 * K, 475),
    "short-ars": Row("minimal/ars", SWIMMER, 10, 300 * K, 325),
    "short-ars-lander": Row(
        "minimal/ars",
        THROTTLE,
        5,
        600 * K,
        200,
        extra="--normalize --directions 8 --top 4 --noise 0.2 --step-size 0.1",
    ),
    "short-es": Row("minimal/openai_es", INVERTED, 10, 300 * K, 950),
    "short-reinforce": Row("minimal/reinforce", CARTPOLE, 10, 150 * K, 475),
    "short-reinforce-inverted": Row(
        "minimal/reinforce", INVERTED, 10, 100 * K, 950, extra="--step-size 0.001 --noise 0.2"
    ),
    "short-ppo": Row("minimal/ppo", CARTPOLE, 10, 50 * K, 475),
    "short-ppo-pendulum": Row(
        "minimal/ppo",
        PENDULUM,
        10,
        100 * K,
        -250,
        extra="--batch-steps 2048 --minibatch 512 --epochs 20 --step-size 0.003"
        " --gamma 0.95 --lam 0.9 --clip 0.1 --noise 1",
    ),
    "short-ppo-lander": Row(
        "minimal/ppo",
        LANDER,
        5,
        400 * K,
        200,
        extra="--batch-steps 4096 --minibatch 256 --step-size 0.002 --gamma 0.997"
        " --lam 0.98 --hidden 128",
    ),
    "short-ppo-inverted": Row("minimal/ppo", INVERTED, 5, 100 * K, 950),
    "short-ddpg": Row(
        "minimal/ddpg_quadcopter", "MinimalQuadcopter-v0", 10, 30 * K, 90, column="arrivals"
    ),
    "short-ddpg-pendulum": Row(
        "minimal/ddpg_quadcopter", PENDULUM, 10, 8 * K, -250, extra="--noise 0.4"
    ),
    "short-erl": Row("minimal/erl", PENDULUM, 10, 100 * K, -250),
    "short-cem": Row(_CEM, CARTPOLE, 10, 200 * K, 475),
    "short-cem-swimmer": Row(
        _CEM,
        SWIMMER,
        10,
        800 * K,
        325,
        extra="--population 24 --noise 2 --extra-noise 0.7",
    ),
    "short-dqn": Row(_DQN, CARTPOLE, 10, 80 * K, 475),
    "short-dqn-acrobot": Row(_DQN, ACROBOT, 10, 40 * K, -100),
    "short-dqn-lander": Row(
        _DQN,
        LANDER,
        5,
        180 * K,
        200,
        extra="--step-size 0.002 --tau 0.2 --update-every 4 --minibatch 128"
        " --buffer-size 30000 --hidden 128",
    ),
    "short-td3": Row(_TD3, PENDULUM, 10, 10 * K, -250),
    "short-td3-lander": Row(
        _TD3,
        THROTTLE,
        5,
        160 * K,
        200,
        extra="--step-size 0.002 --gamma 0.99 --tau 0.1 --noise 0.3 --delay 1 --update-every 3"
        " --buffer-size 30000 --warmup 5000",
    ),
    "ars-dqn": Row(ARS_DQN, CARTPOLE, 3, 60 * K, 400, column="dqn_return"),
    "ars-dqn-teacher": Row(ARS_DQN, CARTPOLE, 3, 60 * K, 400, column="train_return"),
    "self-play": Row(SELF_PLAY, "Kuhn-v0", 3, M, 0.05, column="exploitability"),
    "self-play-plain": Row(
        SELF_PLAY, "Kuhn-v0", 3, M, 0.05, extra="--no-average", column="exploitability"
    ),
    "multipoint": Row(MULTIPOINT, SWIMMER, 3, M, 300, extra="--workers 1"),
    "multipoint-1": Row(MULTIPOINT, SWIMMER, 3, M, 300, extra="--workers 1 --anchors 1"),
    "hill-cartpole": Row("hill_climbing", CARTPOLE, 20, 100 * K, 475, 500),
    "hill-acrobot": Row("hill_climbing", ACROBOT, 5, 300 * K, -100, -85),
    "ars-cartpole": Row("ars", CARTPOLE, 5, 100 * K, 475, 500),
    "ars-swimmer": Row("ars", SWIMMER, 20, 500 * K, 325, 340),
    "ars-lander": Row("ars", LANDER, 3, M, 200, 250),
    "ars-lander-continuous": Row("ars", THROTTLE, 3, M, 200, 250),
    "ars-hopper": Row("ars", HOPPER, 3, 4 * M, 3000, 3200),
    "ars-cheetah": Row("ars", CHEETAH, 3, 5 * M, 3430, 3650),
    "es-cartpole": Row("openai_es", CARTPOLE, 10, 300 * K, 475),
    "es-inverted": Row("openai_es", INVERTED, 10, 450 * K, 950, 1000),
    "es-pendulum": Row("openai_es", PENDULUM, 3, 2 * M, -250, -180),
    "es-swimmer": Row("openai_es", SWIMMER, 3, 1400 * K, 300, 315),
    "es-cheetah": Row("openai_es", CHEETAH, 3, 2900 * K, 2386, 2600),
    "reinforce-cartpole": Row("reinforce", CARTPOLE, 10, 300 * K, 475, 500),
    "reinforce-acrobot": Row("reinforce", ACROBOT, 3, 300 * K, -100, -85),
    "reinforce-inverted": Row("reinforce", INVERTED, 3, 500 * K, 950, 1000),
    "reinforce-lander": Row("reinforce", LANDER, 3, 1500 * K, 200, 230),
    "ppo-cartpole": Row("ppo", CARTPOLE, 10, 50 * K, 475, 500),
    "ppo-cartpole-kl": Row("ppo", CARTPOLE, 10, 50 * K, 475, 500, "--objective kl"),
    "ppo-pendulum": Row("ppo", PENDULUM, 3, 100 * K, -200),
    "ppo-acrobot": Row("ppo", ACROBOT, 3, 200 * K, -85),
    "ppo-car": Row("ppo", "MountainCar-v0", 3, 500 * K, -115, -104),
    "ppo-lander": Row("ppo", LANDER, 3, M, 250, 268),
    "ppo-lander-continuous": Row("ppo", THROTTLE, 3, M, 270, 282),
    "ppo-walker": Row("ppo", "BipedalWalker-v3", 3, 1500 * K, 250, 270),
    "ppo-hopper": Row("ppo", HOPPER, 3, M, 2400, 2700),
    "ppo-cheetah": Row("ppo", CHEETAH, 3, M, 5800),
    "ppo-swimmer": Row("ppo", SWIMMER, 3, M, 280, 300),
    "ppo-swimmer-0.99": Row("ppo", SWIMMER, 2, 300 * K, 280, 300, "--gamma 0.99"),
    "ddpg-hover": Row("ddpg_quadcopter", HOVER, 5, 100 * K, 200, 215),
    "ddpg-hover-1-step": Row("ddpg_quadcopter", HOVER, 2, 100 * K, 200, 215, "--n-step 1"),
    "ars-hover": Row("ars", f"ddpg_quadcopter:{HOVER}", 2, 100 * K, 200, 215),
    "ddpg-takeoff": Row("ddpg_quadcopter", TAKEOFF, 5, 200 * K, 170, 180),
    "ddpg-pendulum": Row("ddpg_quadcopter", PENDULUM, 3, 20 * K, -200),
    "ddpg-lander": Row("ddpg_quadcopter", THROTTLE, 3, 300 * K, 230, 260),
    "erl-pendulum": Row("erl", PENDULUM, 5, 100 * K, -200),
    "erl-car": Row("erl", CAR, 10, 300 * K, 90, 93),
    "erl-swimmer": Row("erl", SWIMMER, 5, 500 * K, 300, 315),
    "erl-swimmer-ea": Row("erl", SWIMMER, 5, 500 * K, 300, 315, "--mode ea"),
    "erl-swimmer-rl": Row("erl", SWIMMER, 5, 500 * K, 300, 315, "--mode rl"),
    "erl-cheetah": Row("erl", CHEETAH, 3, M, 6000, 6200),
    "erl-cheetah-ea": Row("erl", CHEETAH, 3, M, 6000, 6200, "--mode ea"),
    "erl-cheetah-rl": Row("erl", CHEETAH, 3, M, 6000, 6200, "--mode rl"),
    "hill-swimmer": Row("hill_climbing", SWIMMER, 10, M, 300, 330),
    "reinforce-swimmer": Row("reinforce", SWIMMER, 3, 500 * K, 300, 315),
    "ddpg-swimmer": Row("ddpg_quadcopter", SWIMMER, 3, 300 * K, 300, 315),
    "memory-ars": Row("ars", CARTPOLE, 1, 100 * K, 0),
    "memory-ars-long": Row("ars", CARTPOLE, 1, M, 0),
    "memory-es": Row(
        "openai_es", INVERTED, 1, 1, 0, extra="--hidden 256 --pairs 10 --pool process"
    ),
    "memory-es-wide": Row(
        "openai_es", INVERTED, 1, 1, 0, extra="--hidden 256 --pairs 1000 --pool process"
    ),
    "memory-ppo": Row("ppo", CARTPOLE, 1, 50 * K, 0, extra="--eval-every 25000"),
    "memory-ppo-long": Row("ppo", CARTPOLE, 1, 500 * K, 0, extra="--eval-every 25000"),
    "memory-ddpg": Row("ddpg_quadcopter", PENDULUM, 1, 20 * K, 0, extra="--buffer-size 10000"),
    "memory-ddpg-long": Row("ddpg_quadcopter", PENDULUM, 1, 60 * K, 0, extra="--buffer-size 10000"),
    "tabular": Row("tabular_pg", LAKE, 3, M, 0.65),
    "tabular-plain": Row("tabular_pg", LAKE, 3, M, 0.65, extra="--momentum 0"),
    "tabular-plain-4": Row("tabular_pg", LAKE, 3, M, 0.65, extra="--momentum 0 --step-size 4"),
    "lbfgs-cartpole": Row("ppo_lbfgs", CARTPOLE, 5, 300 * K, 475, 500),
    "async-cartpole": Row(
        "async_reinforce", CARTPOLE, 5, 500 * K, 475, 500, "--pool process --workers 2"
    ),
    "sac-pendulum": Row("sac", PENDULUM, 3, 20 * K, -200),
    "cerl-pendulum": Row("cerl", PENDULUM, 3, 100 * K, -200),
    "cerl-swimmer": Row("cerl", SWIMMER, 3, 300 * K, 300),
    "dvd-cup": Row("dvd_es", CUP, 10, M, -300),
    "dvd-cup-0": Row("dvd_es", CUP, 10, M, -300, extra="--diversity 0"),
    "me-es-cup": Row("me_es", CUP, 3, M, -300),
    "me-plain-cup": Row("me_es", CUP, 3, M, -300, extra="--method plain --noise 0.3"),
    "dvd": Row("dvd_es", WALL, 3, 300 * K, -250, -200),
    "dvd-0": Row("dvd_es", WALL, 3, 300 * K, -250, -200, "--diversity 0"),
    "me-es": Row("me_es", WALL, 3, M, -250),
    "me-plain": Row("me_es", WALL, 3, M, -250, extra="--method plain"),
    "rovers-1": Row("merl_rovers", ROVERS, 3, M, 0.9, 0.99, "--coupling 1"),
}
for mode in ["merl", "rl", "matd3"]:
    ROWS[f"rovers-3-{mode}"] = Row("merl_rovers", ROVERS, 3, M, 0.75, extra=f"--mode {mode}")
for name, flags in {
    "ea": "--mode ea --population 20 --elites 4 --repeats 5 --mutation-share 0.3",
    "actualize": "--mode rl --actualize",
}.items():
    ROWS[f"rovers-3-{name}"] = Row("merl_rovers", ROVERS, 3, M, 0.75, extra=flags)
for agents, opinions in [(10, 2), (20, 3)]:
    for method in ["random", "ga", "dp", "learned", "q", "dyna", "dqn"]:
        flags = f"--agents {agents} --opinions {opinions} --method {method}"
        steps = 1 if method in ("random", "dp") else 50 * K  # those two never change
        row = Row("swarm_consensus", "Consensus-v0", 3, steps, 0, extra=flags)
        ROWS[f"swarm-{agents}-{method}"] = row

# Rows and probes that no page shows. The benchmark runs one only if it is named in full.
UNLISTED = {"short-ppo-inverted", "dvd", "dvd-0", "me-es", "me-plain", "rovers-1"}
UNLISTED |= {"rovers-3-actualize", "join-1", "join-0.5", "constant-takeoff"}
UNLISTED |= {"erl-cheetah-ea", "erl-cheetah-rl"}
UNLISTED |= {f"krull-{name}" for name in ["random", "normalize", "raw"]}
UNLISTED |= {f"swarm-20-{name}" for name in ["random", "ga", "q", "dyna", "dqn"]}

# Each picture in docs/images: its x axes, the steps shown, and a label for each row in it.
FIGURES = {
    "swimmer_all.png": (
        ["steps", "seconds"],
        math.inf,
        {
            "hill-swimmer": "hill climbing, γ 1",
            "ars-swimmer": "ARS, γ 1",
            "es-swimmer": "ES, γ 1",
            "reinforce-swimmer": "REINFORCE, γ 0.999",
            "ppo-swimmer": "PPO, γ 0.9999",
            "ddpg-swimmer": "DDPG, γ 0.999",
            "erl-swimmer": "ERL, γ 0.999",
        },
    ),
    "n_step.png": (["steps"], math.inf, {"ddpg-hover": "5-step", "ddpg-hover-1-step": "1-step"}),
    "erl.png": (
        ["steps"],
        math.inf,
        {"erl-swimmer": "erl", "erl-swimmer-ea": "ea", "erl-swimmer-rl": "rl"},
    ),
}

# Pictures that runs draw for themselves: that file of each row's first seed, side by side.
PICTURES = {
    "cerl.png": ("allocation.png", ["cerl-swimmer"]),
    "dvd.png": ("paths.png", ["dvd-cup", "dvd-cup-0"]),
    "me_es.png": ("archive.png", ["me-es-cup", "me-plain-cup"]),
    "rovers.png": ("paths.png", ["rovers-3-merl"]),
    "swarm.png": ("randomness.png", ["swarm-10-dp", "swarm-20-dp"]),
}
