"""Rewrite every script's copied code from its master copy.

The utils section comes from ars.py. So does each function or class in MASTERS, in the scripts
that define one of that name. With --check nothing is written, and a stale copy is an error.
"""

import argparse
import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BEGIN, END = "# --- utils: begin ---", "# --- utils: end ---"
MASTERS = {
    "ars.py": "best_policy Progress rollout evaluate merge_stats sample_stats whitening "
    "worker_env follow_parent make_pool",
    "openai_es.py": "mlp_policy initial_weights centred_ranks z_scores es_gradient adam_step",
}
# Scripts that learn from single transitions define `Step`, and these take precedence in them.
STEP_MASTERS = {
    "reinforce.py": "Step rollout stack evaluate log_prob entropy sample explained_variance "
    "tensor mlp numpy_mlp Agent reward_to_go baseline_features",
    "ppo.py": "gae kl_divergence",
    "ddpg_quadcopter.py": "n_step_returns ou_step noisy ReplayBuffer layer_sizes relu_policy",
}


def scripts() -> list[Path]:
    return sorted(ROOT.glob("*.py")) + sorted(ROOT.glob("extras/*.py"))


def definitions(text: str) -> dict[str, str]:
    """The source of each top-level function and class, and of the utils section."""
    found = {BEGIN: text[text.index(BEGIN) : text.index(END)]}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = "\n".join(text.splitlines()[node.lineno - 1 : node.end_lineno])
    return found


def synced(text: str) -> str:
    """A script's text with every copy brought up to date."""
    own = definitions(text)
    masters = MASTERS | STEP_MASTERS if "Step" in own else MASTERS
    wanted: dict[str, str] = {}
    for file, names in masters.items():
        master = definitions((ROOT / file).read_text(encoding="utf-8"))
        wanted |= {name: master[name] for name in names.split() if name in own}
        wanted.setdefault(BEGIN, master[BEGIN])
    for name, source in wanted.items():
        text = text.replace(own[name], source)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="report stale copies, change nothing")
    check = parser.parse_args().check
    for path in scripts():
        text = path.read_text(encoding="utf-8")
        if (fresh := synced(text)) != text:
            if check:
                sys.exit(f"{path.name} is out of date: run python tools/sync.py")
            path.write_text(fresh, encoding="utf-8", newline="\n")
            print(f"updated {path.name}")


if __name__ == "__main__":
    main()
