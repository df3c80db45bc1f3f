"""Rewrite every script's copied code from its master copy.

The utils section comes from ars.py, and each function or class in COPIES from its master.
A copy keeps its own equation number. Without names, it also notes each script's hash.
"""

import argparse
import ast
import json
import re
import sys
from pathlib import Path

from runfolder.scripts import RELEASED, code_of, released

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = {path.stem: path for path in [*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")]}
BEGIN, END = "# --- utils: begin ---", "# --- utils: end ---"
EQUATION = r"Eq\. \(\d+\)"
POOL = "in_parallel split work gather training_envs Host serve Remote"
SIZING = "output_layer critic_adam size_outputs"
# The master, the names that it holds, and the scripts that have a copy of all of them.
COPIES = [
    ("ars", "require check_ranges", " ".join(SCRIPTS)),
    ("ars", "check_spaces", "hill_climbing openai_es cem reinforce ppo"),
    ("ars", "check_spaces", "ddpg_quadcopter erl dqn td3"),
    ("ars", "check_spaces", "ppo_lbfgs async_reinforce sac cerl ars_dqn"),
    ("ars", "check_spaces to_env", "dvd_es me_es multipoint"),
    ("ars", "to_env", "hill_climbing openai_es cem"),
    ("ars", "Guarded", "hill_climbing openai_es cem reinforce dvd_es me_es multipoint"),
    ("ars", "Guarded", "swarm_consensus"),
    ("ars", "whitening", "openai_es reinforce ppo dvd_es"),
    ("ars", "Trial with_stats", "openai_es"),
    ("ars", POOL, "openai_es ppo_lbfgs async_reinforce cerl"),
    ("ars", "ars_step whitening", "ars_dqn"),
    ("hill_climbing", "rollout", "cem"),
    ("openai_es", "network", "cem"),
    ("openai_es", "network es_gradient adam_step", "dvd_es me_es"),
    ("openai_es", "centred_ranks", "me_es"),
    ("reinforce", "mlp make_critic Standardize value_loss explained_variance", "ppo"),
    ("reinforce", "make_policy snapshot choose_action challenge to_env", "ppo"),
    ("reinforce", "tensor", "ppo erl dqn td3"),
    ("reinforce", "tensor", "ppo_lbfgs async_reinforce sac cerl ars_dqn"),
    ("reinforce", "mlp make_policy to_env", "ppo_lbfgs async_reinforce"),
    ("reinforce", "choose_action", "ppo_lbfgs async_reinforce"),
    ("reinforce", "snapshot", "ppo_lbfgs"),
    ("reinforce", "challenge", "sac tabular_pg ppo_lbfgs async_reinforce"),
    ("reinforce", "baseline_features fit_baseline", "ppo_lbfgs"),
    ("reinforce", "reward_to_go", "tabular_pg async_reinforce"),
    ("reinforce", "value_loss", "async_reinforce"),
    ("reinforce", "Standardize", "ars_dqn"),
    ("ppo", "gae", "ppo_lbfgs"),
    ("ppo_lbfgs", "Actor sample Episode rollout", "async_reinforce"),
    # A critic also sees an episode's last observation, so this Guarded checks that one too.
    ("td3", "Guarded", "ppo ddpg_quadcopter erl dqn"),
    ("td3", "Guarded", "ppo_lbfgs async_reinforce sac cerl ars_dqn merl_rovers"),
    ("td3", "ReplayBuffer", "ddpg_quadcopter erl dqn"),
    ("td3", "mlp td_target polyak follow", "erl dqn"),
    ("td3", "Actor Critic make_policy", "erl"),
    ("td3", "to_env", "ddpg_quadcopter erl"),
    ("td3", "td_target polyak follow ReplayBuffer", "sac cerl ars_dqn"),
    ("td3", "mlp Critic to_env", "sac cerl"),
    ("td3", "Actor make_policy", "cerl"),
    ("td3", "ReplayBuffer", "self_play"),
    ("td3", "mlp polyak follow tensor to_env", "merl_rovers"),
    ("dqn", "to_env", "tabular_pg ars_dqn"),
    ("dqn", "make_policy", "ars_dqn"),
    ("dqn", "output_layer level_and_spread", "ars_dqn async_reinforce"),
    ("dqn", SIZING, "erl cerl merl_rovers"),
    ("dqn", "level_and_spread", "ddpg_quadcopter erl cerl merl_rovers"),
    ("erl", "initialise tournament crossover mutate smooth", "cerl"),
    ("erl", "initialise tournament crossover mutate smooth", "merl_rovers"),
    ("dvd_es", "initial_theta Wall Cup", "me_es"),
    ("dvd_es", "read_run", "me_es swarm_consensus merl_rovers"),
    ("swarm_consensus", "with_world_flags", "merl_rovers"),
]


def definitions(text: str) -> dict[str, str]:
    """The source of each top-level function and class, and of the utils section."""
    found, lines = {BEGIN: text[text.index(BEGIN) : text.index(END)]}, text.splitlines()
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(each.lineno for each in [node, *node.decorator_list])
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def synced(script: str, text: str) -> str:
    """A script's text with every copy brought up to date."""
    own, wanted = definitions(text), {"ars": [BEGIN]}
    for master, names, copies in COPIES:
        if script in copies.split():
            wanted.setdefault(master, []).extend(names.split())
    for master, copied in wanted.items():
        originals = definitions(SCRIPTS[master].read_text(encoding="utf-8"))
        for name in copied:
            source = originals[name]
            if number := re.search(EQUATION, own[name]):
                source = re.sub(EQUATION, number[0], source, count=1)
            text = text.replace(own[name], source)
    return text


def with_todays_hashes() -> dict[str, list[str]]:
    """None is ever dropped, since someone may have a run that it trained."""
    hashes = released()
    for script, path in sorted(SCRIPTS.items()):
        if code_of(path) not in hashes.setdefault(script, []):
            hashes[script].append(code_of(path))
    return hashes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help="names such as ppo (default: all)")
    parser.add_argument("--check", action="store_true", help="report stale copies, change nothing")
    args = parser.parse_args()
    for script in set(args.scripts) - set(SCRIPTS):
        parser.error(f"there is no script {script}")
    for script in args.scripts or SCRIPTS:
        text = SCRIPTS[script].read_text(encoding="utf-8")
        if (fresh := synced(script, text)) != text:
            if args.check:
                sys.exit(f"{script}.py is out of date: run python tools/sync.py")
            SCRIPTS[script].write_text(fresh, encoding="utf-8", newline="\n")
            print(f"updated {script}.py")
    if not args.scripts and (hashes := with_todays_hashes()) != released():
        if args.check:
            sys.exit(f"{RELEASED.name} is out of date: run python tools/sync.py")
        RELEASED.write_text(json.dumps(hashes, indent=2) + "\n", newline="\n")


if __name__ == "__main__":
    main()
