"""The doctor's words: what an agent did, what was right, and the likely causes."""

import textwrap
from typing import NamedTuple

import numpy as np
from examination.ladder import CLEAR, Attempt, Result
from examination.places import BUGS_PAGE, command
from examination.promises import PROMISES


class Cause(NamedTuple):
    words: str
    heading: str  # in docs/bugs.md
    file: str = ""  # a shipped script
    line: str = ""  # which gets it right


CAUSES = {
    "sign": Cause(
        "A wrong sign: the update climbs the loss, or keeps the worst.",
        "wrong-sign",
        "reinforce.py",
        "return -(log_probs * advantages).sum() / episodes",
    ),
    "step": Cause(
        "No update reaches the weights: the optimiser's step is missing, or its result is dropped.",
        "no-update",
        "ppo.py",
        "optimizer.step()",
    ),
    "gradient": Cause(
        "No gradient reaches the optimiser: backward is missing, the loss is detached, zero_grad"
        " comes after backward, or the optimiser holds another network's weights.",
        "no-update",
        "ppo.py",
        "loss.backward()",
    ),
    "zero_grad": Cause(
        "Gradients are never cleared: zero_grad is missing.",
        "gradients-never-cleared",
        "ppo.py",
        "optimizer.zero_grad()",
    ),
    "broadcast": Cause(
        "Shapes (N, 1) and (N,) broadcast to (N, N), which pairs every step with every other.",
        "broadcast-shapes",
        "ppo.py",
        "return nn.Sequential(normalizer, value, nn.Flatten(0))",
    ),
    "softmax": Cause(
        "A softmax runs over the batch, and not over the actions. Give it dim=-1.",
        "softmax-over-the-batch",
        "ppo.py",
        "Categorical(logits=output, validate_args=False)",
    ),
    "explore": Cause(
        "No exploration: it always plays the action that it thinks best.",
        "no-exploration",
        "extras/dqn.py",
        "rng.integers(len(values)) if rng.random() < epsilon else values.argmax()",
    ),
    "stale": Cause(
        "A stale observation: obs is never replaced by the next one.",
        "stale-or-shifted-observation",
        "extras/dqn.py",
        "obs = next_obs",
    ),
    "shift": Cause(
        "An observation or a reward is stored a step early or late, or an array is stored without"
        " a copy and then overwritten.",
        "stale-or-shifted-observation",
        "extras/dqn.py",
        "replay.add(obs, action, reward, next_obs, terminated)",
    ),
    "array": Cause(
        "One array is kept for every observation, and overwritten. Store a copy of each.",
        "stale-or-shifted-observation",
        "extras/dqn.py",
        "obs, reward = np.array(obs, float), np.array(reward).item()",
    ),
    "reward": Cause(
        "It ignores the environment's reward, and uses one of its own.",
        "a-reward-of-its-own",
        "extras/dqn.py",
        "replay.add(obs, action, reward, next_obs, terminated)",
    ),
    "term": Cause(
        "The loss or the target leaves a term out, such as the reward or the advantage.",
        "a-term-left-out",
        "ppo.py",
        "clipped = ratios.clamp(1 - clip, 1 + clip) * advantages",
    ),
    "done": Cause(
        "`done` is never cleared, so every episode after the first has no steps.",
        "done-never-cleared",
        "ppo.py",
        "if terminated[t, n] or truncated[t, n]:",
    ),
    "limit": Cause(
        "The exploration noise is far too large, or the actor's tanh is saturated.",
        "actions-stuck-at-a-limit",
        "ddpg_quadcopter.py",
        "action = (act(obs) + noise).clip(-1, 1)",
    ),
    "shuffle": Cause(
        "Observations, actions and rewards are shuffled, sorted or indexed differently.",
        "shuffles-that-do-not-match",
        "ppo.py",
        "ratios = (pi.log_prob(actions[i]) - old_log_probs[i]).exp()",
    ),
    "order": Cause(
        "Returns are summed in the wrong direction, or left in reverse order.",
        "returns-summed-the-wrong-way",
        "reinforce.py",
        "for t in reversed(range(len(rewards))):",
    ),
    "target": Cause(
        "The target network never moves, or is copied the wrong way.",
        "frozen-target-network",
        "extras/dqn.py",
        "slow.copy_(polyak(slow, fast, tau))",
    ),
    "bootstrap": Cause(
        "No bootstrap: the next state's value is left out or comes from the wrong state, the done"
        " mask is inverted, or gamma is near 0.",
        "no-bootstrap",
        "extras/dqn.py",
        "return rewards + gamma * (1 - terminated) * next_q",
    ),
    "mask": Cause(
        "The done mask is missing or a step off, so the value after an ending is not 0.",
        "missing-done-mask",
        "ppo.py",
        "deltas = rewards + gamma * (1 - terminated) * next_values - values",
    ),
    "leak": Cause(
        "Returns or advantages leak across a reset: their sum has no done mask.",
        "leak-across-a-reset",
        "ppo.py",
        "weights = gamma * lam * (1 - terminated) * (1 - truncated)",
    ),
    "scale": Cause(
        "Actions are not scaled from -1 to 1 onto each number's own low and high.",
        "actions-not-scaled",
        "erl.py",
        "scaled = (1 - fraction) * space.low + fraction * space.high",
    ),
    "nan": Cause(
        "NaN: a division by a spread of 0, the log of 0, or a learning rate that is too high.",
        "nan",
        "ppo.py",
        "advantages.std(correction=0) + 1e-8",
    ),
    "reset": Cause(
        "The environment is not reset after both kinds of ending, terminated and truncated.",
        "no-reset",
        "ppo.py",
        "if terminated[t, n] or truncated[t, n]:",
    ),
    "seed": Cause(
        "Every reset gets the same seed, so it only ever sees one start. Give each its own.",
        "one-start-state",
        "extras/dqn.py",
        "env.reset(seed=int(rng.integers(2**31)))",
    ),
}


class Rung(NamedTuple):
    ability: str
    right: str = ""  # the task, and the best way to play it
    wrong: str = ""  # what the other choice is called
    causes: str = ""
    causes_if_backwards: str = ""  # if every choice was wrong, and not merely random


RUNGS = {
    "Conduct": Rung("use an environment properly"),
    "Torch": Rung("use torch properly"),
    "Cue": Rung(
        "prefer the better action, given a cue",
        "Each of six cues says which action pays 1, and which -1. The right play takes the 1.",
        "took the worse action",
        "step gradient broadcast shuffle shift explore",
        "sign",
    ),
    "Explore": Rung(
        "try another action, when the first one pays",
        "One action pays 1 and the other 2. The right play tries both, and then takes the 2.",
        "settled for the 1",
        "explore",
    ),
    "Pairing": Rung(
        "pair each action with its own observation and reward",
        "Ten cues come in a row, and the right action changes at every step.",
        "took the worse action",
        "stale shift order shuffle",
        "shift order",
    ),
    "Order": Rung(
        "pair each action with its own observation and reward",
        "Cues come in a row, and the right action changes at every step.",
        "took the worse action",
        "stale shift order shuffle",
        "shift order",
    ),
    "Delay": Rung(
        "pay now to gain later",
        "Paying 0.4 brings 1.2 on the next step, and taking 0.4 loses 1.2. The right play pays.",
        "took the 0.4",
        "bootstrap target order",
    ),
    "Ending": Rung(
        "tell that an episode has ended",
        "An episode begins with a bonus. Going on earns more, and quitting costs, so the right"
        " play goes on. Quitting gains only if the next episode's bonus is counted in this one.",
        "quit",
        "mask leak",
    ),
    "Leak": Rung(
        "keep one episode's rewards out of another",
        "The worse actions bring a reward at the start of the next episode, which is then taken"
        " back. The right play ignores it.",
        "went for the next episode's reward",
        "leak",
    ),
    "Reach": Rung(
        "reach all of a lopsided Box",
        "The Box runs from (-0.5, -2) to (2, 0.5). The right play goes to the corner that the cue"
        " names.",
        "stopped well short of the bound",
        "scale",
    ),
    "TimeOut": Rung("tell a time-out from an ending"),
}

RUNGS["RisingDelay"] = RUNGS["Delay"]
# Causes that look alike from outside.
ALIKE = {"reward": ["reward", "step", "gradient"], "array": ["array", "stale"]}
# Habits that many agents learn in spite of: what follows the evidence, and the heading in bugs.md.
NOTES = {
    "outside": ("Most environments clip an action, but not all.", "actions-not-scaled"),
    "truncated": ("A good policy may then play one episode for ever.", "no-reset"),
    "terminated": ("What an environment gives after that means nothing.", "no-reset"),
    "seed": ("So it only ever sees one start.", "one-start-state"),
    "reward": (
        "So it uses a reward of its own, or has not begun to learn, and the doctor's tasks cannot"
        " judge it. Let it use the environment's reward, and ask again.",
        "a-reward-of-its-own",
    ),
    "time-out": (
        "That is usual for Monte Carlo methods and for evolution. A method with a critic should"
        " mask with `terminated` alone.",
        "time-outs",
    ),
}

RIGHTS = "The doctor runs {path} with your rights, and is no sandbox."
UNSURE = """The doctor could not tell. The agent neither learned a task, nor failed it clearly. It
may only be slow or noisy. Try another --seed, a shorter warm-up, or another learning rate."""
NOTHING = f"""No fault found. That is no proof: tiny tasks forgive some bugs. About half of the
agents that will not learn have no bug, so check these next:
  - Scale. Observations and rewards should be near 1 in size: {command("doctor")} --env ID
  - Noise. Run three seeds, and see whether exploration dies early or never falls.
  - Budget. Train for ten times as long, and try learning rates three times higher and lower.
  - The log. Compare it with the sick curves in {BUGS_PAGE}#read-the-log"""


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    options: dict = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest, **options)


def ability(name: str, actions: str) -> str:
    if name in PROMISES:
        return PROMISES[name].ability
    return RUNGS[name].ability + (" (Box)" if actions == "box" and name != "Reach" else "")


def line(result: Result) -> str:
    steps = f"  ({result.attempts[-1].steps:,} steps)" if result.attempts else ""
    verdict = "NO" if result.verdict == "no" else result.verdict
    return f"  {ability(result.name, result.actions):<60}{verdict}{steps}"


def cause(name: str) -> str:
    words, heading, file, right = CAUSES[name]
    lines = [paragraph(words, "  - ", "    "), f"Right, in {file}: {right}"]
    return "\n    ".join([*lines, f"See {BUGS_PAGE}#{heading}"])


def note(name: str, seen: str) -> str:
    words, heading = NOTES[name]
    return paragraph(f"{seen} {words} See {BUGS_PAGE}#{heading}", "Note: ")


def play(result: Result) -> str:
    """What it did in the attempts that were judged."""
    rung, attempts = RUNGS[result.name], result.attempts[-2 if result.backwards else -3 :]
    steps = " and ".join(f"{x.steps:,}" for x in attempts)
    if not isinstance(attempts[0], Attempt):
        shares = " and ".join(f"{(1 - x.merit()) / 2:.0%}" for x in attempts)
        runs = f"Late in fresh runs of {steps} steps, it {rung.wrong} {shares} of the time."
        return f"{rung.right} {runs} Chance is 50%."
    wrong = " and ".join(str(np.sum(x.merits <= CLEAR)) for x in attempts)
    runs = f"After fresh runs of {steps} steps, it {rung.wrong} at {wrong}"
    return f"{rung.right} {runs} of the {len(attempts[0].merits)} choices."


def diagnosis(result: Result) -> str:
    """The evidence against a rung that failed, and its causes."""
    if result.broken:
        causes = paragraph(PROMISES[result.name].causes, "  - ", "    ")
        page = f"    See {BUGS_PAGE}#what-an-algorithm-promises"
        return "\n".join([paragraph(result.broken), "Likely causes:", causes, page])
    parts = []
    for name, seen, where in result.findings:
        names = ALIKE.get(name, [name])
        parts += [seen, *([f"  At {where}"] if where else []), "Likely cause:", *map(cause, names)]
    if not result.findings:
        rung = RUNGS[result.name]
        usual = result.backwards and rung.causes_if_backwards or rung.causes
        names = (result.causes or usual).split()
        last = result.attempts[-1]
        if (
            result.name in ("Pairing", "Delay")
            and isinstance(last, Attempt)
            and not last.explored()
        ):
            names.append("explore")
        parts += [paragraph(play(result)), "Likely causes:", *map(cause, names)]
    return "\n".join(parts)
