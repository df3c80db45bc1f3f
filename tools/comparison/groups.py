"""Group the runs that differ only in their seed, and name each group."""

import re
import sys
from collections import defaultdict
from pathlib import PurePosixPath

from comparison.runs import Run

Groups = dict[str, dict[str, list[Run]]]  # by panel, then by label


def _name(run: Run, runs: list[Run]) -> str:
    """The shipped script, or the student's file with as much of its path as tells it apart."""
    script, file = run.config["script"], run.config.get("file")
    if not run.source:
        return script if file in (None, script.rpartition("/")[2]) else f"{file}.py"
    path = PurePosixPath(run.source)
    others = {PurePosixPath(other.source).parts for other in runs} - {path.parts}
    depth = 1
    while any(parts[-depth:] == path.parts[-depth:] for parts in others):
        depth += 1
    return str(PurePosixPath(*path.parts[-depth:]))


def _label(run: Run, namesakes: list[Run], show: list[str], panels: str | None) -> list[str]:
    """What tells this run from the others of its name on its task."""
    script = run.config["script"]
    kin = [other.config for other in namesakes if other.config["script"] == script]
    words = [f"({script})"] if len(kin) < len(namesakes) else []
    if len({config["env"] for config in kin if ":" in config["env"]}) > 1:
        words.append(f"env={run.config['env']}")  # one id, from different files
    settings = run.settings
    for name in dict.fromkeys(name for config in kin for name in config):
        if name in settings and name not in {"script", "env", "env_kwargs", "seed", panels}:
            differs = name != "file" and any(x.get(name) != run.config[name] for x in kin)
            if differs or name in show:
                words.append(f"{name}={run.config[name]}")
    return words


def _code_label(run: Run, namesakes: list[Run], on_task: list[Run]) -> list[str]:
    """Its versions, where another run has others. An edited task matters across scripts too."""
    kin = [other for other in namesakes if other.config["script"] == run.config["script"]]
    same_module = [other for other in on_task if len({run.module, other.module} - {""}) < 2]
    words = []
    for name, others in {"code": kin, "env_code": same_module}.items():
        if len({other.versions[name] for other in others}) > 1:
            words.append(f"{name}={run.versions[name]}")
    return words


def _one_try_a_seed(runs: list[Run]) -> list[Run]:
    """Of several tries of a seed: one that diverged, or else the scored, furthest or latest."""

    def progress(run: Run) -> tuple[bool, bool, int]:
        return bool(run.diverged), run.fresh_score is not None, run.steps

    tries = defaultdict(list)
    for run in runs:
        tries[str(run.config.get("seed", run.folder))].append(run)
    kept = []
    for seed, twins in tries.items():
        kept.append(best := max(twins, key=lambda run: (progress(run), run.saved)))
        for run in twins:
            if run is not best:
                note = f"Skipped {run.folder}: another try of seed {seed}, as is {best.folder}"
                if progress(run) == progress(best) and run.score != best.score:
                    note += ". Their scores differ: if you edited the environment, use the sweep"
                print(note, file=sys.stderr)
    return kept


def group(runs: list[Run], show: list[str], panels: str | None = None) -> Groups:
    """Runs by task and their value of `panels`, then by file and the settings that differ."""

    def order(run: Run) -> tuple[str, float, str]:
        value = run.config.get(panels or "")
        return run.task, value if isinstance(value, int | float) else 0, run.config["script"]

    named = [(run, run.task, _name(run, runs)) for run in sorted(runs, key=order)]
    groups: Groups = defaultdict(lambda: defaultdict(list))
    for run, task, name in named:
        namesakes = [other for other, *key in named if key == [task, name]]
        on_task = [other for other, other_task, _ in named if other_task == task]
        words = _label(run, namesakes, show, panels) + _code_label(run, namesakes, on_task)
        label = " ".join([name, *words])
        panel = f"{task}, {panels}={run.config.get(panels, 'unset')}" if panels else task
        groups[panel][label].append(run)
    for labelled in groups.values():
        for label in labelled:
            labelled[label] = _one_try_a_seed(labelled[label])
    return groups


def relabel(groups: Groups, old: str, new: str) -> Groups:
    """The groups with these whole words replaced, in their labels and their panels' titles."""
    words = re.compile(rf"(?<!\S){re.escape(old)}(?=,? |$)")

    def replace(text: str) -> str:
        return words.sub(lambda _: new, text).strip(", ")

    texts = {*groups, *(label for labelled in groups.values() for label in labelled)}
    if not any(words.search(text) for text in texts):
        raise ValueError(f"no label has the words {old}. There are: {'; '.join(sorted(texts))}")
    renamed: Groups = {}
    for panel, labelled in groups.items():
        renamed[replace(panel)] = {replace(label): runs for label, runs in labelled.items()}
    if [*map(len, renamed.values())] != [*map(len, groups.values())]:
        raise ValueError(f"replacing {old} would give two groups one label")
    return renamed
