"""A copy of one of our scripts, as the checks of its promises train it and read it."""

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any
from unittest.mock import patch

import numpy as np
from examination.libraries import seed_all
from examination.loading import Enough
from examination.stages import Stage

BUDGETS = [1, 3, 6]  # times a check's steps, in each try; a slow answer gets there too
OVERRUN = 10_000  # steps that a last iteration may play past the budget


@dataclass
class Broken(Exception):
    promise: str  # in promises.PROMISES
    seen: str


class NoWay(Exception):
    """The file gives no way to make a check. That is never held against it."""


def keeps(promise: str, condition: object, seen: str) -> None:
    if not condition:
        raise Broken(promise, seen)


def with_tries(attempt: Callable[["Subject", int], None]) -> Callable[["Subject"], None]:
    """A check that makes the attempt with a larger budget and a new seed, until one succeeds."""

    def check(subject: Subject) -> None:
        for i, budget in enumerate(BUDGETS):
            try:
                return attempt(replace(subject, seed=subject.seed + i), budget)
            except Broken:
                if budget == BUDGETS[-1]:
                    raise

    return check


@contextmanager
def reading() -> Iterator[None]:
    """Around our own use of a file's networks, which it is free to have built in another way."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise NoWay from error


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A file that seeds nothing must also get the same result each time."""
    seed_all(seed)
    # default_rng() without a seed, and an unseeded environment, get their entropy from here.
    with patch("numpy.random.bit_generator.randbits", random.getrandbits):
        yield


def config_of(script: Any, settings: dict) -> Any:
    names = {field.name for field in fields(script.Config)}
    return script.Config(**{name: x for name, x in settings.items() if name in names})


@dataclass
class Subject:
    script: Any
    name: str  # of the script that it is a copy of
    actions: list[str]  # the kinds that it takes: "discrete", "box" or both
    seed: int = 0
    feed: Callable[[], None] = lambda: None  # called at each step, to show that it has not hung
    defaults: dict = field(default_factory=dict)  # in place of its own

    def config(self, settings: dict, **more: Any) -> Any:
        return config_of(self.script, self.defaults | settings | more | {"seed": self.seed})

    def new_policy(self, stage: Stage, config: Any) -> Any:
        with reading(), seeded(self.seed):
            return self.script.make_policy(stage, config)

    def train(self, stages: list[Stage], config: Any, each: Callable, start: Any = None) -> None:
        """Calls each(policy) after each iteration, until config.steps or until that raises Enough.

        With `start`, the file's make_policy gives that policy.
        """

        def after_step() -> None:
            self.feed()
            if sum(len(stage.log) for stage in stages) > config.steps + OVERRUN:
                raise NoWay

        for stage in stages:
            stage.after_step = after_step
        with ExitStack() as stack:
            stack.enter_context(seeded(self.seed))
            if start is not None:
                make = stack.enter_context(patch.object(self.script, "make_policy"))
                make.return_value = start
            try:
                for _, policy in self.script.train(stages[0], config, *stages[1:]):
                    if start is not None and not make.called:
                        raise NoWay
                    each(policy)
                    if sum(len(stage.log) for stage in stages) >= config.steps:
                        break
            except Enough:
                pass

    def last_policy(self, stage: Stage, config: Any, start: Any = None) -> Any:
        last: dict[str, Any] = {}
        self.train([stage], config, lambda policy: last.update(policy=policy), start)
        if not last:
            raise NoWay
        return last["policy"]

    def values(self, policy: Any, stage: Stage, states: list[int], lean: float) -> np.ndarray:
        """What each critic says, as (critics, states). A Q is asked about this action."""
        obs = np.array([stage.observe(state) for state in states])
        actions = np.full((len(obs), 1), lean, np.float32)
        with reading():
            if self.name == "ddpg_quadcopter":
                critic = self.script.make_critic(stage, policy.config)
                critic.set_weights(policy.critic_weights)
                return critic([obs, actions]).numpy().reshape(1, len(obs))
            torch = sys.modules["torch"]
            obs, actions = torch.from_numpy(obs), torch.from_numpy(actions)
            if self.name == "dqn":
                outputs = [policy.network(obs)[:, int(lean > 0)]]
            elif self.name in ("td3", "erl"):
                outputs = [critic(obs, actions) for critic in policy.critics]
            else:
                outputs = [policy.critic(obs)]
            return np.array([x.detach().numpy().reshape(len(obs)) for x in outputs])


def takes_several(script: Any) -> bool:
    """Whether its train takes more environments than one."""
    train = getattr(script, "train", None)
    kinds = [x.kind for x in inspect.signature(train).parameters.values()] if train else []
    return inspect.Parameter.VAR_POSITIONAL in kinds


@contextmanager
def torch_steps(hook: Callable[[Any], None]) -> Iterator[None]:
    """Calls hook(optimizer) just before each step of any of torch's optimisers."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    with register_optimizer_step_pre_hook(lambda optimizer, *_: hook(optimizer)):
        yield


def fit(weights: Any, loss: Callable, steps: int) -> None:
    """Shape one of the file's torch networks before a check, however it is built."""
    with reading():
        optimizer = sys.modules["torch"].optim.Adam(weights, 0.01)
        for _ in range(steps):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
