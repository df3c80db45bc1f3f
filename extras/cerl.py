# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "torch>=2.6", "joblib>=1.5", "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Collaborative ERL: a portfolio of learners with different horizons, and a bandit to fund them.

Khadka et al. (2019), arXiv:1905.00976. This is erl.py with a learner for each discount γ. All
learn from one replay buffer. Those that do well, or have been tried little, get more of the
rollouts, and every few generations all migrate. Its page is docs/extras.md.

    (1)  a parent is the fittest of 3 actors drawn at random
    (2)  a child takes each neuron from one of its two parents
    (3)  a mutation adds N(0, 0.1|w|) or N(0, 10|w|) to a weight w, or resets it to N(0, 1)
    (4)  y = r + γ Q'(s', μ'(s'))               only r if the episode terminated
    (5)  θ' ← (1 - τ) θ' + τ θ                  Q' and μ' are slow copies, the target networks
    (6)  v ← 0.2 return + 0.8 v                 a learner's value, or the fitness of a line
    (7)  U = v scaled to 0..1 + 0.9 √(ln(Σ visits) / visits)        slots go in proportion to U

The critic Q minimises (Q(s, a) - y)², and the learner's actor μ maximises Q(s, μ(s)).
N(0, s) has standard deviation s.

    python extras/cerl.py
    python extras/cerl.py --env Swimmer-v4
    python extras/cerl.py --gammas 0.9 0.99 --lineage
"""

import json
import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, flatdim
from matplotlib.figure import Figure
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "Pendulum-v1"  # Gymnasium id; its actions must be a bounded Box
    seed: int = 0  # decides the whole run
    steps: int = 100_000  # training steps in the environment, by all the actors together
    gammas: tuple[float, ...] = (0.9, 0.99, 0.997, 0.9995)  # γ, a discount for each learner
    slots: int = 4  # b, noisy episodes that the learners share in a round
    rounds: int = 1  # rounds in a generation, each followed by updates
    population: int = 10  # k, actors that evolve
    elites: int = 2  # e, the fittest actors, which survive untouched
    lineage: bool = False  # keep as many elites again, by the recent fitness of their lines
    mutation_prob: float = 0.9  # the chance that a child is mutated
    mutation_share: float = 0.1  # the largest share of its weights that then change
    sync_every: int = 5  # ω, generations between migrations
    learner: Literal["ddpg", "td3"] = "td3"  # TD3 has two critics, smoothing and a delay
    step_size: float = 0.001  # α, Adam's learning rate for the actors
    critic_step_size: float = 0.001  # and for the critics
    n_step: int = 3  # n, real rewards in a target; 1 is the paper's target
    tau: float = 0.01  # τ, how fast the target networks follow
    exploration: Literal["ou", "gaussian"] = "ou"  # noise that drifts, or is fresh at each step
    noise: float = 0.2  # σ, the size of the noise on a learner's actions
    updates_per_step: float = 0.1  # each learner's gradient steps for each step that anyone plays
    minibatch: int = 128  # transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    warmup: int = 1000  # steps played before the first update
    hidden: int = 64  # the width of both hidden layers
    layer_norm: bool = False  # in the critics
    device: str = "cpu"  # where the learners train, such as cuda; episodes are played on the CPU
    pool: Literal["thread", "process", "ray"] = "thread"  # where episodes are played
    workers: int = min(os.cpu_count() or 1, 4)  # environments that play at the same time
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 10_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 10  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        self.gammas = tuple(self.gammas)  # config.json holds a list
        check_settings(self)


def mlp(inputs: int, widths: list[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    """ReLU layers, then a linear one. With `layer_norm`, odd inputs cannot give huge outputs."""
    network = nn.Sequential()
    for width in widths:
        network.append(nn.Linear(inputs, width))
        if layer_norm:
            network.append(nn.LayerNorm(width, elementwise_affine=False))
        network.append(nn.ReLU())
        inputs = width
    return network.append(nn.Linear(inputs, outputs))


class Actor(nn.Module):
    """μ: from observations to actions between -1 and 1."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
        self.network = mlp(inputs, [config.hidden, config.hidden], outputs)

    def forward(self, obs: Tensor) -> Tensor:
        return self.network(obs).tanh()


class Critic(nn.Module):
    """Q: from a batch of observations and actions to one value each."""

    def __init__(self, env: gym.Env, config: Config, layer_norm: bool = False) -> None:
        super().__init__()
        inputs = flatdim(env.observation_space) + flatdim(env.action_space)
        self.network = mlp(inputs, [config.hidden, config.hidden], 1, layer_norm)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.network(torch.cat([obs, actions], 1)).squeeze(1)  # from (N, 1) to (N,)


@torch.no_grad()
def initialise(network: nn.Module, gain: float) -> nn.Module:
    """Draw new weights, which keep a signal's size. A small `gain` makes the outputs near 0."""
    linears = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    for layer in linears:
        layer.weight.normal_(0, layer.in_features**-0.5)
        layer.bias.zero_()
    linears[-1].weight *= gain
    return network


def tournament(fitness: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Eq. (1), the indices of `count` winners. Entrants are drawn with replacement."""
    entrants = rng.integers(len(fitness), size=(count, 3))
    return np.array([three[fitness[three].argmax()] for three in entrants])


@torch.no_grad()
def crossover(a: torch.nn.Module, b: torch.nn.Module) -> torch.nn.Module:
    """Eq. (2), a new network. A neuron is a row of an nn.Linear's weight, and its bias."""
    from copy import deepcopy  # here, so that this function can be pasted alone

    child = deepcopy(a)
    for layer, other in zip(child.modules(), b.modules()):  # every layer, however deep
        if isinstance(layer, torch.nn.Linear) and isinstance(other, torch.nn.Linear):
            from_b = torch.rand(layer.out_features) < 0.5
            for mine, theirs in zip(layer.parameters(), other.parameters()):  # weight, then bias
                mine[from_b] = theirs[from_b]
    return child


@torch.no_grad()
def mutate(parent: torch.nn.Module, share: float) -> torch.nn.Module:
    """Eq. (3), a new network. `share` of the weights change: 90% a little, 5% a lot, 5% reset."""
    from copy import deepcopy

    child = deepcopy(parent)
    for w in child.parameters():
        noise, dice = torch.randn_like(w), torch.rand_like(w)
        small = dice < 0.9 * share
        large = (0.9 * share <= dice) & (dice < 0.95 * share)
        reset = (0.95 * share <= dice) & (dice < share)
        w[small] += 0.1 * w[small].abs() * noise[small]
        w[large] += 10 * w[large].abs() * noise[large]
        w[reset] = noise[reset]
        w.clamp_(-1e6, 1e6)  # mutations multiply, and could overflow in a long run
    return child


def choose_elites(fitness: Array, lines: Array, config: Config) -> Array:
    """The indices of the fittest actors, and with `lineage`, of the best lines among the rest."""
    by_fitness = np.argsort(-fitness)
    elites, rest = by_fitness[: config.elites], by_fitness[config.elites :]
    if not config.lineage:
        return elites
    by_line = rest[np.argsort(-lines[rest])]
    return np.append(elites, by_line[: config.elites])


def evolve(policy: "Policy", fitness: Array, config: Config, rng: np.random.Generator) -> None:
    """Replace the population with its elites, and then children."""
    population = policy.population
    lines = moving_average(policy.lines.numpy(), fitness, known=bool(policy.generations))
    elites = choose_elites(fitness, lines, config)
    parents = tournament(fitness, 2 * (len(population) - len(elites)), rng).reshape(-1, 2)
    policy.population = nn.ModuleList(population[i] for i in elites)
    for a, b in parents:
        child = crossover(population[a], population[b])
        if rng.random() < config.mutation_prob:
            child = mutate(child, share=rng.uniform(0, config.mutation_share))
        policy.population.append(child)
    # A child inherits half from each parent. An elite counts as both of its own parents.
    parents = np.vstack([np.column_stack([elites, elites]), parents])
    policy.lines = tensor(lines[parents].mean(1))
    policy.ancestry = policy.ancestry[parents].mean(1)


def migrate(policy: "Policy") -> None:
    """Copies of the learners' actors take the last children's places, and compete like the rest."""
    first = len(policy.population) - len(policy.actors)
    for i, actor in enumerate(policy.actors):
        policy.population[first + i] = deepcopy(actor)
    policy.lines[first:] = policy.values
    policy.ancestry[first:] = torch.eye(len(policy.actors))


def moving_average(old: "Any", new: "Any", known: bool) -> "Any":
    """Eq. (6). The first value stands alone, since a start at 0 would flatter negative returns."""
    return 0.2 * new + 0.8 * old if known else new


def upper_bounds(values: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """Eq. (7), for learners that have all been visited. Values that all tie count as 0."""
    scaled = (values - values.min()) / (np.ptp(values) or 1)
    return scaled + 0.9 * np.sqrt(np.log(visits.sum()) / visits)


def allocate(values: Array, visits: Array, slots: int, rng: np.random.Generator) -> Array:
    """The learner that gets each slot, drawn by Eq. (7). The first time, they take turns."""
    if len(values) == 1 or not visits.all():
        return np.arange(slots) % len(values)
    bounds = upper_bounds(values, visits)
    return rng.choice(len(values), slots, p=bounds / bounds.sum())


def td_target(
    rewards: torch.Tensor, terminated: torch.Tensor, next_q: torch.Tensor, gamma: "Any"
) -> torch.Tensor:
    """Eq. (4). `terminated`, the done mask, is 1 or 0. A time-out is 0, and so bootstraps."""
    return rewards + gamma * (1 - terminated) * next_q


def polyak(slow: torch.Tensor, fast: torch.Tensor, tau: float) -> torch.Tensor:
    """Eq. (5), a target network's new weights."""
    return (1 - tau) * slow + tau * fast


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move every weight of a target network a little towards the trained network's."""
    for slow, fast in zip(target.parameters(), network.parameters()):
        slow.copy_(polyak(slow, fast, tau))


def smooth(actions: Tensor) -> Tensor:
    """TD3's noise on the target's action, so that the actor cannot exploit a narrow peak of Q."""
    return (actions + (0.2 * torch.randn_like(actions)).clamp(-0.5, 0.5)).clamp(-1, 1)


class ReplayBuffer:
    """The newest `size` transitions, in an array for each part of a transition."""

    def __init__(self, size: int) -> None:
        self.size, self.added = size, 0
        self.arrays: list[Array] = []

    def add(self, *transition: Any) -> None:
        if not self.arrays:  # the first transition shows the shapes
            self.arrays = [np.zeros((self.size, *np.shape(x)), np.float32) for x in transition]
        for array, part in zip(self.arrays, transition):
            array[self.added % self.size] = part  # once full, this replaces the oldest
        self.added += 1

    def sample(self, count: int | tuple, rng: np.random.Generator) -> list[Array]:
        rows = rng.integers(min(self.added, self.size), size=count)
        return [array[rows] for array in self.arrays]


class Learner:
    """DDPG or TD3: an actor, critics, their target networks, and the update that trains them."""

    def __init__(self, policy: "Policy", index: int, config: Config) -> None:
        self.config, self.index = config, index  # its discount is config.gammas[index]
        self.updates, self.updates_due = 0, 0.0
        self.actor = policy.actors[index]
        self.critics: Any = policy.critics[index]
        self.target_actor = deepcopy(self.actor).to(config.device)
        self.target_critics: Any = deepcopy(self.critics).to(config.device)
        rate = config.step_size  # fused gives the same result, faster
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), rate, fused=True)
        self.critic_optimizer = critic_adam(self.critics, config.critic_step_size)
        self.learning = False  # until the warm-up is over

    def own_view(self, batch: list[Array]) -> list[Tensor]:
        """A batch on the device, with only the sums and the discounts of this learner's γ."""
        obs, actions, returns, next_obs, terminated, discounts = batch
        returns, discounts = returns[:, self.index], discounts[:, self.index]
        parts = obs, actions, returns, next_obs, terminated, discounts
        return [torch.from_numpy(part).to(self.config.device) for part in parts]

    def update(self, batch: list[Array]) -> None:
        obs, actions, returns, next_obs, terminated, discounts = self.own_view(batch)
        td3 = self.config.learner == "td3"
        with torch.no_grad():
            next_actions = self.target_actor(next_obs)
            if td3:
                next_actions = smooth(next_actions)
            next_q = self.target_critics[0](next_obs, next_actions)
            if td3:  # the lower of the two critics
                next_q = torch.min(next_q, self.target_critics[1](next_obs, next_actions))
            targets = td_target(returns, terminated, next_q, discounts)
        q1 = self.critics[0](obs, actions)
        critic_loss = nn.functional.mse_loss(q1, targets)
        if td3:
            q2 = self.critics[1](obs, actions)
            critic_loss = (critic_loss + nn.functional.mse_loss(q2, targets)) / 2
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.critic_optimizer.step()

        self.updates += 1
        if not td3 or self.updates % 2 == 0:  # TD3's actor waits for the critics to settle
            actor_loss = -self.critics[0](obs, self.actor(obs)).mean()
            self.actor_optimizer.zero_grad()
            actor_loss.backward()
            self.actor_optimizer.step()
            follow(self.target_actor, self.actor, self.config.tau)
            follow(self.target_critics, self.critics, self.config.tau)

    def learn(self, replay: ReplayBuffer, new_steps: int, rng: np.random.Generator) -> None:
        """Make the updates that the newly played steps have earned."""
        networks = nn.ModuleList([self.actor, self.critics]).to(self.config.device)
        if not self.learning and replay.added >= self.config.warmup:
            size_critic(self, replay.sample(1000, rng))  # start Q near this task's returns
            self.learning = True
        if self.learning:
            self.updates_due += self.config.updates_per_step * new_steps
        while self.updates_due >= 1:
            self.update(replay.sample(self.config.minibatch, rng))
            self.updates_due -= 1
        networks.cpu()  # where they play, and are saved


@dataclass
class Episode:
    observations: list[Array]  # one more than there are steps
    actions: list[Array]
    rewards: list[float]
    terminated: bool  # the task ended, so that nothing more can be earned; or else time ran out


@torch.no_grad()
def rollout(
    env: Any, actor: nn.Module, sigma: float, seed: int, noise_seed: int, config: Config
) -> Episode:
    """One episode, with noise of size σ."""
    obs, _ = env.reset(seed=int(seed))
    observations, actions, rewards = [obs], [], []
    rng = np.random.default_rng(noise_seed)
    noise = np.zeros(flatdim(env.action_space))
    kept = 0.85 if config.exploration == "ou" else 0  # Ornstein-Uhlenbeck noise drifts
    terminated = truncated = False
    while not (terminated or truncated):
        noise = kept * noise + sigma * rng.standard_normal(noise.shape)
        action = (actor(tensor(obs)).numpy() + noise).clip(-1, 1)
        obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
        observations.append(obs)
        actions.append(action)
        rewards.append(reward)
    return Episode(observations, actions, rewards, terminated)


def store(episode: Episode, replay: ReplayBuffer, config: Config) -> None:
    """Add an episode to the buffer, with a sum and a discount for each γ."""
    observations, actions, rewards = episode.observations, episode.actions, episode.rewards
    gammas = np.array(config.gammas)
    powers = np.array([gammas**k for k in range(config.n_step + 1)])  # row k has each γ^k
    # In Eq. (4), the sum of n rewards stands for r, γ^n for γ, and the state after them for s'.
    for t in range(len(rewards)):
        end = min(t + config.n_step, len(rewards))
        totals = rewards[t:end] @ powers[: end - t]
        done = episode.terminated and end == len(rewards)
        replay.add(observations[t], actions[t], totals, observations[end], done, powers[end - t])


def in_parallel(job: Callable, envs: list, tasks: list[tuple]) -> list:
    """job(env, *task) for each task, in order. A thread for each environment plays a share."""
    if len(envs) == 1:
        return work(job, envs[0], tasks)
    with ThreadPoolExecutor(len(envs)) as pool:
        futures = []
        for env, share in zip(envs, split(tasks, len(envs))):
            futures.append(pool.submit(work, job, env, share))
        return gather(futures, envs)


def train(env: gym.Env, config: Config, *more_envs: gym.Env, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    check_device(config.device)
    policy = make_policy(env, config, state)
    envs = [Guarded(each) for each in [env, *more_envs]]
    learners = [Learner(policy, i, config) for i in range(len(config.gammas))]
    replay = ReplayBuffer(config.buffer_size)
    rng = np.random.default_rng([config.seed, policy.steps])
    values, visits = policy.values.numpy(), policy.visits.numpy()  # these share the policy's memory

    def play(actors: list[nn.Module], sigma: float, seed: int) -> Array:
        """Each actor plays an episode into the replay buffer. Gives their returns."""
        tasks = [(actor, sigma, seed, rng.integers(2**31), config) for actor in actors]
        episodes = in_parallel(rollout, envs, tasks)
        for episode in episodes:
            store(episode, replay, config)
            policy.steps += len(episode.rewards)
            policy.episodes += 1
        return np.array([sum(episode.rewards) for episode in episodes])

    learned_until = policy.steps
    while policy.steps < config.steps:  # an iteration is one generation
        seed = int(rng.integers(2**31))  # the same start for all, so that returns compare
        fitness = play(list(policy.population), 0, seed)
        policy.network = policy.population[int(fitness.argmax())]  # the champion
        log = champion_columns(config, fitness.max(), policy.ancestry[fitness.argmax()])
        evolve(policy, fitness, config, rng)

        earned: list[list[float]] = [[] for _ in learners]  # each one's returns
        for _ in range(config.rounds):
            slots = allocate(values, visits, config.slots, rng)
            totals = play([learners[i].actor for i in slots], config.noise, seed)
            for i, total in zip(slots, totals):
                values[i] = moving_average(values[i], total, known=visits[i] > 0)
                visits[i] += 1
                earned[i].append(total)
            for learner in learners:  # all learn from every step, whoever played it
                learner.learn(replay, policy.steps - learned_until, rng)
            learned_until = policy.steps

        policy.generations += 1
        if int(policy.generations) % config.sync_every == 0:
            migrate(policy)

        row: dict = {"steps": policy.steps, "episodes": policy.episodes}
        row["train_return"] = np.concatenate([fitness, *earned]).mean()
        row.update(log)
        row.update(learner_columns(config, earned, values))
        yield row, deepcopy(policy)  # a copy, which stays as it is from now on


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
class Policy(nn.Module):
    """What is saved. Calling it gives the champion's action; training calls the networks in it."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        self.space, self.steps, self.episodes = env.action_space, 0, 0
        # The population starts with large outputs, so that its actors differ.
        actors = [initialise(Actor(env, config), gain=1) for _ in range(config.population)]
        self.population, self.network = nn.ModuleList(actors), deepcopy(actors[0])
        self.actors, self.critics = nn.ModuleList(), nn.ModuleList()  # an entry for each learner
        for _ in config.gammas:
            self.actors.append(initialise(Actor(env, config), gain=0.01))
            count = 2 if config.learner == "td3" else 1
            critics = [Critic(env, config, config.layer_norm) for _ in range(count)]
            self.critics.append(nn.ModuleList(initialise(critic, gain=1) for critic in critics))
        self.generations: Tensor = nn.Buffer(torch.tensor(0))
        self.values = nn.Buffer(torch.zeros(len(config.gammas)))  # v, for each learner
        self.visits = nn.Buffer(torch.zeros(len(config.gammas)))  # and the slots that it has had
        # For each actor: the recent fitness of its line, and how much it owes to each learner.
        self.lines: Tensor = nn.Buffer(torch.zeros(config.population))
        self.ancestry: Tensor = nn.Buffer(torch.zeros(config.population, len(config.gammas)))

    @torch.no_grad()
    def forward(self, obs: Array) -> Array:
        require(np.ndim(obs) == 1, "give the policy one observation at a time")
        return to_env(self.space, self.network(tensor(obs)).numpy())

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        weights = {name: x.numpy().copy() for name, x in self.state_dict().items()}
        return weights | {"steps": np.array(self.steps), "episodes": np.array(self.episodes)}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    require(isinstance(env.action_space, Box), "this needs a Box of actions: for Discrete, use DQN")
    if not state:
        return Policy(env, config)
    with torch.random.fork_rng([]):  # loading must not use up a seeded run's random numbers
        policy = Policy(env, config)
    saved = {name: torch.tensor(x) for name, x in state.items()}
    policy.steps, policy.episodes = int(saved.pop("steps")), int(saved.pop("episodes"))
    policy.load_state_dict(saved)
    return policy


def challenge(env: gym.Env, config: Config, best: Policy, last: Policy) -> Policy:
    """The end of a run's final match: the best champion must also beat every learner's actor."""
    rivals = []
    for i in range(len(last.actors)):
        learner = deepcopy(last)
        learner.network = learner.actors[i]
        rivals.append(learner)
    rivals.append(best)
    return rivals[match(env, rivals, starts(config, 4, 20)).mean(0).argmax()]


def to_env(space: Any, action: Array) -> Array:
    """Numbers from -1 to 1, stretched over a Box's range."""
    require(np.isfinite(action).all(), "the weights diverged, or an observation is NaN")
    fraction = (action.astype(float).reshape(space.shape) + 1) / 2
    scaled = (1 - fraction) * space.low + fraction * space.high
    if space.dtype.kind != "f":
        scaled = scaled.round()
    return np.array(scaled.clip(space.low, space.high), space.dtype)


def tensor(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


@torch.no_grad()
def size_critic(learner: Learner, batch: list[Array]) -> None:
    """Fit Q to the size of this task's returns, before its first update."""
    obs, actions, returns, next_obs, terminated, discounts = learner.own_view(batch)
    critic, discounts = learner.critics[0], discounts * (1 - terminated)
    errors = returns + discounts * critic(next_obs, learner.actor(next_obs)) - critic(obs, actions)
    critics = [*learner.critics, *learner.target_critics]
    shift, spread = level_and_spread(errors.cpu().numpy(), discounts.cpu().numpy())
    # Only if the rewards are mostly one constant. Elsewhere, these learners do better from Q = 0.
    if abs(shift) > 100 * spread:
        size_outputs(critics, learner.critic_optimizer, errors, discounts)


def output_layer(network: nn.Module) -> nn.Linear:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


def critic_adam(critics: Any, step_size: float) -> torch.optim.Optimizer:
    """Adam, with a learning rate of its own for the output layers. `fused` is just quicker."""
    last = [weights for critic in critics for weights in output_layer(critic).parameters()]
    rest = [weights for x in critics for weights in x.parameters() if weights not in set(last)]
    groups = [{"params": rest, "initial_lr": step_size}, {"params": last, "initial_lr": step_size}]
    return torch.optim.Adam(groups, step_size, fused=True)


@torch.no_grad()
def size_outputs(critics: list, optimizer: Any, errors: Tensor, discounts: Tensor) -> None:
    """Start Q at the task's mean value, and let its output move as far as the returns vary.

    Adam moves a weight by about α a step. So Q would otherwise spend thousands of updates on
    reaching -300, say, and until then would not tell one action from another.
    """
    shift, spread = level_and_spread(errors.cpu().numpy(), discounts.cpu().numpy())
    for critic in critics:
        if output_layer(critic).bias is not None:
            output_layer(critic).bias.add_(shift)
    optimizer.param_groups[-1]["lr"] *= spread
    optimizer.param_groups[-1]["initial_lr"] *= spread


def level_and_spread(errors: Array, discounts: Array) -> tuple[float, float]:
    """What to add to every Q so that the errors y - Q average 0, and their spread, at least 1."""
    # Adding c to Q adds discount × c to y, so it takes (1 - discount) c off an error.
    shift = errors.mean() / max(1 - discounts.mean(), 0.001)
    return float(shift), max(1.0, float(np.std(errors - (1 - discounts) * shift)))


def champion_columns(config: Config, fitness: float, ancestry: Tensor) -> dict:
    """`ancestor` is the γ of the learner from which most of the champion descends."""
    share = ancestry.max().item()
    ancestor = config.gammas[ancestry.argmax()] if share else "none"
    return {"champion_return": fitness, "ancestor": ancestor, "ancestor_share": share}


def learner_columns(config: Config, earned: list[list[float]], values: Array) -> dict:
    log: dict = {}
    for gamma, returns, value in zip(config.gammas, earned, values):
        log[f"return_{gamma}"] = np.mean(returns) if returns else np.nan
        log[f"slots_{gamma}"] = len(returns)
        log[f"value_{gamma}"] = value
    return log


def draw_pictures(folder: Path, rows: list[dict]) -> None:
    """The utils section calls this at the end of a run, for allocation.png."""
    gammas = [name.removeprefix("slots_") for name in rows[0] if name.startswith("slots_")]
    steps = [row["steps"] for row in rows]
    slots = np.cumsum([[row[f"slots_{gamma}"] for row in rows] for gamma in gammas], axis=1)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    for gamma, shares in zip(gammas, slots / slots.sum(0)):
        left.plot(steps, shares, ".-")
        right.plot(steps, [row[f"value_{gamma}"] for row in rows], ".-", label=f"γ {gamma}")
    left.set(xlabel="training steps", ylabel="share of the slots so far", ylim=(0, None))
    right.set(xlabel="training steps", ylabel="learner's value")
    right.locator_params("x", nbins=4)
    right.legend()
    figure.savefig(folder / "allocation.png")


def split(tasks: list, count: int) -> list[list]:
    """`count` shares of nearly equal size."""
    return [[tasks[i] for i in share] for share in np.array_split(range(len(tasks)), count)]


def work(job: Callable, env: Any, share: list[tuple]) -> list:
    """One thread's share. If its environment is in another process, the share is sent there."""
    if hasattr(env.env, "remotely"):
        return env.env.remotely(lambda there: work(job, Guarded(there), share))
    return [job(env, *task) for task in share]


def gather(futures: list[Future], envs: list) -> list:
    """Wait for the threads, and join their results."""
    try:
        for future in as_completed(futures):
            future.result()  # raises what that thread raised
    except BaseException:  # also Ctrl-C
        for env in envs:
            env.limit = 0  # stops the other threads at their next step
        raise
    return [result for future in futures for result in future.result()]


def training_envs(config: Config) -> Iterator[gym.Env]:
    """The environments that the command line gives to `train`."""
    for _ in range(config.workers):
        if config.pool == "thread" or config.workers == 1:
            yield make_env(config)
        else:
            yield Remote(config)


class Host:
    """Makes an environment in a worker process, and keeps it. `tasks` are the registered ones."""

    def __init__(self, config: Config, tasks: dict) -> None:
        gym.registry.update(tasks)
        self.env = make_env(config)

    def call(self, job: Callable, *args: Any) -> Any:
        return job(self.env, *args)


def serve(pipe: Any, config: Config, tasks: dict) -> None:
    """A worker process does the jobs that come down the pipe, until that closes."""
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), Host(config, tasks).env as env:
        while True:
            job, args = pickle.loads(pipe.recv_bytes())
            try:
                answer = job(env, *args)
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc().strip()}")
                answer = error
            pipe.send_bytes(import_module("cloudpickle").dumps(answer))


class Remote(gym.Env):
    """Stands for an environment that lives in a process of its own, here or on a Ray cluster."""

    def __init__(self, config: Config) -> None:
        self.pool = config.pool
        self.host: Any
        tasks = {} if ":" in config.env else gym.registry  # a notebook's task is in no file
        if self.pool == "ray":
            ray = import_module("ray")
            if not ray.is_initialized():
                ray.init()
            cores = ray.cluster_resources()["CPU"]
            require(config.workers <= cores, f"lower workers: the cluster has {cores:g} cores")
            self.host = ray.remote(num_cpus=1)(Host).remote(config, tasks)
        else:
            # Unlike multiprocessing's, these processes can be sent code from a notebook's cell.
            loky = import_module("joblib.externals.loky.backend").get_context("loky")
            self.pipe, far_end = loky.Pipe()
            self.host = loky.Process(target=serve, args=(far_end, config, tasks))
            self.host.env = {"OMP_NUM_THREADS": "1"}  # one core for each process
            self.host.start()
            far_end.close()

    def remotely(self, job: Callable, *args: Any) -> Any:
        """job(env, *args), done where the environment is."""
        if self.pool == "ray":
            return import_module("ray").get(self.host.call.remote(job, *args))
        try:
            self.pipe.send_bytes(import_module("cloudpickle").dumps((job, args)))
            answer = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise RuntimeError("a worker process was terminated: try --pool thread") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    observation_space: Any = property(lambda self: self.remotely(getattr, "observation_space"))
    action_space: Any = property(lambda self: self.remotely(getattr, "action_space"))

    @property
    def unwrapped(self) -> Any:
        raise ValueError("the environment is in another process: use --pool thread to reach it")

    def reset(self, **keywords: Any) -> tuple:
        return self.remotely(lambda env: env.reset(**keywords))

    def step(self, action: Any) -> tuple:
        return self.remotely(lambda env: env.step(action))

    def close(self) -> None:
        if self.pool == "ray":
            self.remotely(lambda env: env.close())
            import_module("ray").kill(self.host)
        else:
            self.pipe.close()
            self.host.join()


class Guarded:
    """The same task, with a stop at the faults that would spoil a run in silence."""

    def __init__(self, env: Any, limit: float = 100_000) -> None:
        self.env, self.limit = env, limit
        self.observation_space, self.action_space = env.observation_space, env.action_space

    unwrapped = property(lambda self: self.env.unwrapped)

    def reset(self, **keywords: Any) -> tuple:
        obs, info = self.env.reset(**keywords)
        require(np.isfinite(obs).all(), "the environment returned NaN or infinity")
        self.length = 0
        return np.array(obs, float), info  # a copy, since an environment may reuse its array

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, reward = np.array(obs, float), np.array(reward).item()
        finite = np.vdot(obs, obs) < np.inf  # quicker than np.isfinite, and NaN fails it too
        require(finite and abs(reward) < np.inf, "the environment returned NaN or infinity")
        self.length += 1
        remedy = """add TimeLimit, or --env-kwargs '{"max_episode_steps": 1000}'"""
        require(self.length <= self.limit, f"an episode does not end: {remedy}")
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_settings(config: Config) -> None:
    sizes = "population slots rounds sync_every step_size critic_step_size n_step tau"
    check_ranges(
        config,
        above_zero=f"{sizes} updates_per_step minibatch buffer_size hidden workers",
        from_zero="elites noise warmup",
        up_to_one="mutation_prob mutation_share tau",
    )
    require(config.learner in ["ddpg", "td3"], "learner must be ddpg or td3")
    require(config.exploration in ["ou", "gaussian"], "exploration must be ou or gaussian")
    require(config.pool in ["thread", "process", "ray"], "pool must be thread, process or ray")
    learners = len(config.gammas)
    require(len(set(config.gammas)) == learners > 0, "gammas must be one or more, all different")
    require(all(0 <= gamma <= 1 for gamma in config.gammas), "gammas must be from 0 to 1")
    require(config.slots >= learners, f"slots must be {learners} or more, one for each learner")
    room = config.elites * (2 if config.lineage else 1) + learners
    require(config.population >= room, f"population must hold {room} elites and migrants")
    require(config.steps > config.warmup, "steps must be above warmup, or nothing is learned")


def check_ranges(config: Config, above_zero: str, from_zero: str = "", up_to_one: str = "") -> None:
    """Each text lists the names of some settings."""
    settings = vars(config)
    for name in f"steps eval_every eval_episodes {above_zero}".split():
        require(0 < settings[name] < np.inf, f"{name} must be above 0")
    for name in f"seed {from_zero}".split():
        require(0 <= settings[name] < np.inf, f"{name} must be 0 or more")
    for name in up_to_one.split():
        require(0 <= settings[name] <= 1, f"{name} must be from 0 to 1")
    try:
        dict(**json.loads(config.env_kwargs))
    except (ValueError, TypeError):
        raise ValueError("""env_kwargs must be JSON text, such as '{"size": 5}'""") from None


def check_spaces(env: gym.Env) -> None:
    is_gymnasium = isinstance(getattr(env, "observation_space", None), gym.Space)
    require(is_gymnasium, "env has no Gymnasium spaces: see docs/homework.md#other-interfaces")
    sees, acts = env.observation_space, env.action_space
    is_vector = isinstance(sees, Box) and len(sees.shape) == 1
    require(is_vector, f"{sees} is not a vector: pass one environment, in FlattenObservation")
    bounded = isinstance(acts, Box) and np.abs([acts.low, acts.high], dtype=float).max() < 1e6
    advice = "remove ClipAction, or see docs/usage.md#other-kinds-of-action"
    require(bounded or isinstance(acts, Discrete), f"{acts} is not a bounded Box: {advice}")


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"torch cannot use the device {device} here: try --device cpu") from error


NAME = "cerl"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {
    "Pendulum": dict(pool="process"),
    # The learners are those of erl.py's preset. Over a long horizon, the pessimism of TD3's lower
    # critic adds up. Many rounds and a small buffer keep the data close to the learners' own gaits.
    "Swimmer": dict(
        steps=500_000,
        rounds=5,
        sync_every=1,
        mutation_share=0.6,
        learner="ddpg",
        step_size=0.0003,
        critic_step_size=0.003,
        n_step=5,
        tau=0.1,
        noise=0.4,
        updates_per_step=0.08,
        buffer_size=30_000,
        hidden=32,
        layer_norm=True,
        pool="process",
        eval_every=30_000,
        eval_episodes=3,
    ),
}

# --- utils: begin ---
import argparse
import csv
import hashlib
import json
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

FILE = Path(globals().get("__file__", NAME))  # a notebook has no __file__, and so no CODE
TEXT = FILE.read_text("utf-8-sig", "replace") if FILE.is_file() else ""
CODE = hashlib.sha256(TEXT.encode()).hexdigest()[:16] if TEXT else None


def preset(env: str = Config.env, **overrides: Any) -> Config:
    task = env.split(":")[-1].split("/")[-1].split("-v")[0]  # whatever its version
    return Config(env, **PRESETS.get(task, {}) | overrides)


def flatten(space: Any, obs: Any) -> np.ndarray:
    """Gymnasium's own would read a state of -1 as the last, and 0.5 in an integer Box as 0."""
    if isinstance(space, gym.spaces.Box):
        return np.asarray(obs).reshape(space.low.size)
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], obs[key]) for key in keys])
    if obs not in space:
        raise ValueError(f"the observation {obs} is not in {space}")
    return np.asarray(gym.spaces.flatten(space, obs), float)


def make_env(config: Config) -> Any:
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass)")  # about the v4 tasks
    with suppress(ImportError):
        import_module("mujoco").set_mju_user_warning(warnings.warn)  # and not to MUJOCO_LOG.TXT
    if config.env.startswith("."):
        raise ImportError(f"{config.env} is a path: name a module, as in my_env:Mine-v0")
    if ":" in config.env:
        sys.path.insert(0, str(Path.cwd()))  # where my_env:Mine-v0 finds my_env.py
    env = gym.make(config.env, **{"disable_env_checker": True, **json.loads(config.env_kwargs)})
    space = env.observation_space
    flat = gym.spaces.flatten_space(space)
    return gym.wrappers.TransformObservation(env, lambda obs: flatten(space, obs), flat)


def starts(config: Config, purpose: int, count: int) -> list[int]:
    """Seeds for episodes. Purpose 1 evaluates, and 2 scores. Training uses neither."""
    return np.random.default_rng([config.seed, 0, purpose]).integers(2**31, size=count).tolist()


def evaluate(env: Any, policy: Policy, seeds: list[int]) -> dict[str, Any]:
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(evaluate, policy, seeds)
    env, returns, lengths = Guarded(env), np.zeros(len(seeds)), np.zeros(len(seeds))
    for i, seed in enumerate(seeds):
        policy.reset()
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[i] += reward
        lengths[i] = env.length
    if "eval_columns" in globals():  # a script may add columns of its own
        return {"eval_return": returns} | eval_columns(policy, returns, lengths)  # type: ignore
    return {"eval_return": returns}


def match(env: gym.Env, rivals: list[Policy], seeds: list[int]) -> np.ndarray:
    """Returns, as (seeds, rivals). The rivals take turns, in case the task is still changing."""
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(match, rivals, seeds)
    return np.array(
        [[evaluate(env, x, [seed])["eval_return"][0] for x in rivals] for seed in seeds]
    )


class StatCollector(list):
    """A run's rows, in which each column is a named series. It saves them, and draws them."""

    def __init__(self, config: Config) -> None:
        self.folder = Path(config.out or f"runs/{NAME}-{time.time_ns()}")
        if (self.folder / "progress.csv").exists():
            raise FileExistsError(f"{self.folder} already holds a run: choose another --out")
        settings = {"script": NAME, "file": FILE.stem, "code": CODE} | vars(config) | {"out": None}
        for name, x in settings.items():
            is_plain = np.isscalar(x) or isinstance(x, tuple | list | dict | None)
            require(is_plain, f"the setting {name} cannot be saved: use a number, text or a tuple")
        self.settings = json.dumps(settings, indent=2, default=np.generic.item)
        self.best: dict = {}  # the state with the highest evaluation
        self.best_return = -np.inf

    def start(self, columns: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "config.json", "x") as file:  # "x" fails if a run has been first
            file.write(self.settings.replace('"goal": Infinity', '"goal": 1e999'))  # valid JSON
        self.file = open(self.folder / "progress.csv", "x", 1, "utf-8", newline="")  # noqa: SIM115
        first = ["iteration", "steps", "episodes", "seconds", "train_return", "eval_return"]
        self.log = csv.DictWriter(self.file, dict.fromkeys(first + columns))
        self.log.writeheader()
        tqdm.write(f"Writing to {self.folder}")

    def add(self, row: dict, state: dict) -> None:
        require(all(np.isfinite(x).all() for x in state.values()), "the weights diverged")
        require(not any(name.startswith("best_") for name in state), "rename Policy's best_ field")
        if not self:
            self.start(list(row))
        require(set(row) <= set(self.log.fieldnames), "give every column in the first row, as NaN")
        row = {"iteration": len(self) + 1} | {name: x for name, x in row.items() if x == x}
        self.log.writerow(row)  # where a value was NaN, its cell is empty
        score, self.latest = row.get("eval_return", np.nan), state
        if score >= self.best_return:
            self.best, self.best_return = state, score
        self.append(row)
        if "eval_return" in row:
            with suppress(PermissionError):  # a virus scanner may have it open: try next time
                self.save()

    def save(self) -> None:
        arrays: dict = self.latest | {"format_version": 2, "best_return": self.best_return}
        arrays |= {f"best_{name}": x for name, x in self.best.items()}
        np.savez(self.folder / "draft.npz", **arrays)
        (self.folder / "draft.npz").replace(self.folder / "checkpoint.npz")  # whole, or not at all

    def draw(self, axes: Any, name: str, against: str = "steps") -> None:
        known = [row for row in self if name in row]
        axes.plot([row[against] for row in known], [row[name] for row in known], ".-", label=name)

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self:
            return
        self.file.close()
        self.save()
        if error:
            (self.folder / "error.txt").write_text(ascii(error))
        figure = Figure(layout="constrained")
        axes = figure.add_subplot(xlabel="training steps", ylabel="return")
        self.draw(axes, "train_return")
        self.draw(axes, "eval_return")
        axes.legend()
        figure.savefig(self.folder / "curve.png")
        if "draw_pictures" in globals():  # a script may add its own
            draw_pictures(self.folder, self)  # type: ignore


def run(config: Config) -> Path:
    """Train, and leave the settings, the log, the best policy and its score in a new folder."""
    stats, due, training, start = StatCollector(config), 0, np.nan, time.monotonic()
    with ExitStack() as stack:  # closes and saves on the way out, also after Ctrl-C or an error
        eval_env = stack.enter_context(make_env(config))
        drifts = eval_env.has_wrapper_attr("update_running_mean")  # each copy would in its own way
        require(not drifts, "remove NormalizeObservation and NormalizeReward, or scores are wrong")
        if "training_envs" in globals():  # a script may train on several
            env, *more_envs = [stack.enter_context(x) for x in training_envs(config)]  # type: ignore
        else:
            env, more_envs = stack.enter_context(make_env(config)), []
        stack.push(stats.close)
        bar = stack.enter_context(tqdm(total=config.steps, unit="step", disable=None, leave=False))
        seeds = starts(config, 1, config.eval_episodes)
        for row, policy in train(env, config, *more_envs):
            judges_itself = "eval_return" in row
            if row["steps"] >= min(due, config.steps) and not judges_itself:
                results = evaluate(eval_env, policy, seeds)
                row = row | {name: np.mean(values) for name, values in results.items()}
            due = (row["steps"] // config.eval_every + 1) * config.eval_every
            stats.add({"seconds": round(time.monotonic() - start, 3)} | row, policy.state())
            bar.update(row["steps"] - bar.n)
            training = stats[-1].get("train_return", training)
            if (score := stats[-1].get("eval_return")) is not None:
                bar.write(
                    f"{row['steps']:,} steps: training {training:.2f}, evaluation {score:.2f}"
                )
                if score >= config.goal:
                    break

        # A task may change as it trains, so the rivals meet on the task as training has left it.
        require(stats.best, "no row had a number for its eval_return")
        last, best = [make_policy(eval_env, config, x) for x in [stats.latest, stats.best]]
        if stats.best is not stats.latest and not judges_itself:
            best = [last, best][match(env, [last, best], seeds).mean(0).argmax()]
        if "challenge" in globals():  # a script may have more rivals
            best = challenge(env, config, best, last)  # type: ignore
        stats.best = best.state()
        saved = make_policy(eval_env, config, stats.best)  # just as load_policy will give it
        returns = evaluate(env, saved, starts(config, 2, 20))["eval_return"]
    result = {"mean": returns.mean(), "std": returns.std(), "episodes": len(returns)}
    (stats.folder / "score.json").write_text(json.dumps(result))
    how = ", sampling its actions" if stats.best.get("samples") else ""
    print(
        f"Score: {returns.mean():.2f} ± {returns.std():.2f} on {len(returns)} fresh episodes{how}"
    )
    print(f'Run folder: {stats.folder}\nWatch it: python tools/watch.py "{stats.folder}"')
    return stats.folder


def load_policy(run_dir: str | Path) -> Any:
    """A run's best policy, from the environment's own observation to a valid action."""
    saved = dict(np.load(Path(run_dir, "checkpoint.npz")))
    require(saved["format_version"] == 2, "an older format: convert it with tools/upgrade.py")
    settings = json.loads(Path(run_dir, "config.json").read_bytes())
    require(settings.pop("script") == NAME, f"{run_dir} is not a run of {NAME}")
    config = Config(**{name: x for name, x in settings.items() if name not in ["file", "code"]})
    module = config.env.rpartition(":")[0].replace(".", "/")  # what gym.make would import
    homes = [x.resolve() for root in [".", *sys.path] for x in Path(root, module, "_").parents]
    require(not module or Path(run_dir).resolve() not in homes, "env imports from the run folder")
    del saved["best_return"]
    best = {name.removeprefix("best_"): x for name, x in saved.items() if name.startswith("best_")}
    with make_env(config) as env:
        policy = make_policy(env, config, best)
    act: Any = lambda obs: policy(env.observation(obs))  # noqa: E731
    act.reset = policy.reset
    return act


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may have no Greek
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    args = [] if "kernel_launcher" in sys.argv[0] else sys.argv[1:]  # a notebook has no flags
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--env", default=Config.env)  # the task chooses the other flags' defaults
    mistakes = gym.error.Error, ImportError, FileExistsError, NotADirectoryError, PermissionError
    try:
        run(tyro.cli(Config, args=args, default=preset(first.parse_known_args(args)[0].env)))
    except (*mistakes, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


# --- utils: end ---

if __name__ == "__main__":
    main()
