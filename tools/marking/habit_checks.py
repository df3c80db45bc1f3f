"""Faults that a tiny task forgives, and a real one does not.

Each run has a fixed seed and length, so that a file always gets the same mark.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

from examination import report
from examination.loading import Enough, current_line
from marking.judging import holds
from marking.learning_checks import Feed, policies
from marking.trials import Trial

STEPS = 1000  # at most, for each kind of action
CALLS = 4  # of DDPG's equations, which is two updates


def check_torch(script: Any, trial: Trial, feed: Feed) -> None:
    from examination.torch_watch import TorchWatch  # only now, since it imports torch

    task = trial.task(0)
    watch = TorchWatch(getattr(task.action_space, "n", None))
    watch.check_play(task.record, task.states + 1)
    with watch.watching():
        for _ in policies(script, task, trial.settings | dict(seed=0, steps=STEPS), feed):
            if watch.has_seen_enough():
                break
    for _, seen, line in watch.findings():
        holds(
            False, f"it can {report.RUNGS['Torch'].ability}", f"{seen} At {line}" if line else seen
        )


def check_shapes(script: Any, trial: Trial, feed: Feed) -> None:
    """TensorFlow has no such hooks, so this sees what reaches the equations, which take (N,)."""
    tf = sys.modules["tensorflow"]
    faults, calls = list[str](), list[str]()

    def watched(name: str, function: Callable) -> Callable:
        def call(*args: Any, **keywords: Any) -> Any:
            shapes = [tuple(x.shape) for x in (*args, *keywords.values()) if hasattr(x, "shape")]
            if len({len(shape) for shape in shapes if shape}) > 1:
                line = current_line(sys._getframe(1))  # the caller's
                faults.append(f"{name} would broadcast shapes {shapes}. At {line}")
            calls.append(name)
            if len(calls) == CALLS:
                raise Enough  # eager updates are slow
            return function(*args, **keywords)

        return call

    # A right file may work only when it is compiled, as that turns its arrays into tensors.
    with suppress(Enough, ValueError, TypeError, AttributeError), ExitStack() as stack:
        for name in ["td_target", "critic_loss"]:
            stack.enter_context(patch.object(script, name, watched(name, getattr(script, name))))
        # Eagerly and without AutoGraph, so that the student's own line is on the stack.
        tf.config.run_functions_eagerly(True)
        stack.callback(tf.config.run_functions_eagerly, False)
        settings = trial.settings | dict(seed=0, steps=60, warmup=5, minibatch=8)
        run = policies(script, trial.task(0), settings, feed)
        tf.autograph.experimental.do_not_convert(list)(run)
    holds(not faults, "no (N, 1) against (N,)", faults and faults[0])


def check_habits(script: Any, name: str, trials: list[Trial], feed: Feed) -> None:
    first_of_each_kind = {trial.actions: trial for trial in reversed(trials)}
    for trial in first_of_each_kind.values():
        if name == "ddpg_quadcopter":
            check_shapes(script, trial, feed)
        elif "torch" in sys.modules:
            check_torch(script, trial, feed)
