"""The lessons' code, sums, formulas and commands are those of the scripts."""

import ast
import doctest
import json
import re
import shlex
import textwrap
from dataclasses import fields, replace
from importlib import import_module
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pictures
import pytest
import tyro
from drawings import logs
from helpers import PATHS, ROOT, python, snippet, source
from matplotlib.mathtext import MathTextParser
from measuring import answers

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMON = "env seed steps env_kwargs eval_every eval_episodes goal out".split()
each_lesson = pytest.mark.parametrize("name", answers.LESSONS)


def page(name):
    return (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def is_excerpt(block, code):
    return any(f"\n{textwrap.indent(block, ' ' * n)}" in code for n in range(0, 20, 4))


@each_lesson
def test_each_excerpt_equals_the_source(name):
    excerpts = [x for x in blocks(page(name), "python") if "Landing-v0" not in x]
    assert len(excerpts) >= 2
    for excerpt in excerpts:
        assert is_excerpt(excerpt, source(name)), excerpt


@each_lesson
def test_the_page_says_where_a_reader_can_stop(name):
    assert "The algorithm ends here" in " ".join(page(name).split())
    assert "\n# The algorithm ends here" in source(name)


def test_the_readmes_excerpt_equals_the_source():
    excerpts = blocks(PAGES[0].read_text(encoding="utf-8"), "python")
    assert any(is_excerpt(excerpt, source("ars")) for excerpt in excerpts)


@each_lesson
def test_each_number_is_one_equation_and_is_followed_by_its_function(name):
    text = page(name)
    shown = re.findall(r'\\qquad \((\d)\)\n```\n\n```python\n[^`]*?"""Eq\. \((\d)\)', text)
    functions = [x for x in ast.parse(source(name)).body if isinstance(x, ast.FunctionDef)]
    docstrings = "\n".join(ast.get_docstring(function) or "" for function in functions)
    numbers = set(re.findall(r"(?m)^Eq\. \((\d)\)", docstrings))
    assert shown == [(n, n) for n in sorted(numbers)] and text.count(r"\qquad (") == len(shown)


@each_lesson
def test_the_worked_example_is_recomputed(name):
    (example,) = blocks(page(name), "pycon")
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(example, {}, name, "", 0)
    )
    assert result.attempted >= 3 and not result.failed


@each_lesson
def test_each_experiment_has_an_answer_and_its_command_starts(name):
    text, script = page(name), import_module(name)
    assert text.count("<details>") == text.count("</details>") >= 3
    file = PATHS[name].relative_to(ROOT).as_posix()
    commands = dict.fromkeys(re.findall(rf"(?m)^python {file}\b(.*)", text))  # each once
    assert len(commands) >= 3
    rows = []
    for flags in map(shlex.split, commands):
        env = flags[flags.index("--env") + 1] if "--env" in flags else script.Config.env
        config = tyro.cli(script.Config, args=flags, default=script.preset(env))
        if env.startswith(("ale_py:", "landing:")) or ("Lander" in env and not find_spec("Box2D")):
            continue  # these need a package or a file that may not be here
        if hasattr(config, "batch_steps"):
            config = replace(config, batch_steps=64)
        with gym.make(env, max_episode_steps=3, **json.loads(config.env_kwargs)) as task:
            rows.append(next(script.train(task, config))[0])
        assert rows[-1]["steps"] > 0
    assert all(f"| `{column}` |" in text for column in rows[0].keys() - {"steps", "episodes"})


@each_lesson
def test_the_algorithm_is_numbered_steps_that_each_quote_the_script(name):
    section = page(name).split("\n## The algorithm\n")[1].split("\n## ")[0]
    steps = re.split(r"(?m)^\d+\. ", re.sub(r"\$`.+?`\$", "", section))[1:]  # without formulas
    code = source(name).partition("# --- utils: begin")[0]
    loop = code[code.index("\ndef train(") :].split("\n\n\n")[0]
    quotes = [re.findall(r"(?<!`)`([^`\n]+)`(?!`)", step) for step in steps]
    assert len(steps) >= 4
    for step, its_quotes in zip(steps, quotes):
        assert any(len(x) > 10 and x in loop for x in its_quotes), step
        assert all(x in code for x in its_quotes if not x.startswith("--")), step


@each_lesson
def test_each_answer_is_a_table_of_five_seeds_at_equal_budgets(name):
    experiments = answers.read(name)
    assert len(experiments) == page(name).count("<details>")
    for experiment in experiments:
        configs = [answers.parse(command)[1] for command in experiment.commands]
        assert len(configs) >= 2 and len({(x.env, x.steps, x.seed) for x in configs}) == 1
        assert len(experiment.seeds) >= 5 and experiment.seeds[0] >= 100
        widths = {line.count(" | ") for line in experiment.table.splitlines()}
        assert widths == {len(experiment.headings)}


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("Score", 7),
        ("`x` at the start", 1.5),
        ("`x` at the end", 3),
        ("`x` on average", 3.5),
        ("Highest `x`", 9),
        ("Lowest `x`", 1),
        ("Steps until `x` reaches 4", 40),
        ("Steps until `x` reaches 10", np.inf),
    ],
)
def test_what_an_answers_heading_measures(heading, expected, tmp_path):
    rows = "".join(f"{10 * i},{x}\n" for i, x in enumerate([1, 2, "", 9, 3, "", 4, 2], 1))
    (tmp_path / "progress.csv").write_text(f"steps,x\n{rows}")
    (tmp_path / "score.json").write_text('{"mean": 7}')
    assert answers.figure(heading, tmp_path) == expected


def test_a_cell_is_the_median_and_the_range():
    assert answers.cell([-1234.5, 0.01234, np.inf]) == "0.012 (−1,230 to never)"
    assert answers.cell([499.9, 500, 500]) == "500"


@each_lesson
def test_the_page_names_each_of_the_algorithms_flags_and_no_other(name):
    settings = {field.name for field in fields(import_module(name).Config)}
    flags = re.findall(r"(?<![\w-])--(?:no-)?([a-z][\w-]*)", page(name).split("## Variants")[1])
    named = {flag.replace("-", "_") for flag in flags}
    assert settings - set(COMMON) <= named <= settings


def test_the_ddpg_lessons_landing_task_rewards_a_gentle_landing_most(monkeypatch):
    monkeypatch.setitem(gym.registry, "Landing-v0", None)  # so that it is gone afterwards
    del gym.registry["Landing-v0"]
    exec(snippet("ddpg_quadcopter.md", "class Landing"), {})

    def fly(speed):
        """The discounted return of holding this vertical speed, and whether the craft landed."""
        env = gym.make("Landing-v0")
        env.reset(seed=0)
        craft, rewards, terminated, truncated = env.unwrapped, [], False, False
        craft.position[:], craft.attitude[:] = [0, 0, 0.3], [1, 0, 0, 0]
        craft.velocity[2] = speed
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(np.zeros(4, np.float32))
            rewards.append(reward)
        return np.dot(rewards, 0.98 ** np.arange(len(rewards))), terminated, craft.landed

    landing, hover, crash = fly(-0.5), fly(0), fly(-2)
    assert [x[1:] for x in (landing, hover, crash)] == [(True, True), (False, False), (True, False)]
    assert landing[0] > hover[0] > crash[0] and round(hover[0]) == 25


def test_the_corridor_has_the_returns_that_the_lesson_gives():
    """The expected steps from each cell solve a linear system, made from the task's own moves."""
    env = gym.make("tools.drawings.corridor:Corridor-v0").unwrapped
    moves = np.zeros((2, 3, 4))
    for action, cell in np.ndindex(2, 3):
        env.cell = cell
        assert env.step(action)[1:3] == (-1, env.cell == 3)
        moves[action, cell, env.cell] = 1

    def expected_return(right):
        chances = (1 - right) * moves[0] + right * moves[1]
        return -np.linalg.solve(np.eye(3) - chances[:, :3], np.ones(3))[0]

    best = max(np.arange(1, 100) / 100, key=expected_return)
    assert best == 0.59 and [round(expected_return(x), 1) for x in [best, 0.5]] == [-11.7, -12]
    assert not any(np.linalg.matrix_power(x[:, :3], 200)[0].sum() < 1 for x in moves)


def test_the_bugs_page_quotes_real_lines():
    text = page("bugs")
    quotes = re.findall(r"\| (?:extras/)?(\w+)\.py: `(.+)` \|", text)
    quotes += re.findall(r"(?s)```python\n# (?:extras/)?(\w+)\.py\n(.*?)\n```", text)
    assert len(quotes) >= text.count("```python\n# ") + text.count(".py: `") > 20
    for name, lines in quotes:
        assert " ".join(lines.split()) in " ".join(source(name).split()), (name, lines)


def test_each_sick_curves_edit_fits_its_script():
    for name, _, right, _ in logs.SICK.values():
        assert source(name).count(right) == 1, right


@pytest.mark.parametrize("path", PAGES, ids=range(len(PAGES)))
def test_formulas_parse_and_markdown_cannot_eat_them(path):
    """GitHub leaves alone only what is in a math fence, or between $` and `$."""
    text, parser = path.read_text(encoding="utf-8"), MathTextParser("path")
    for formula in blocks(text, "math") + re.findall(r"\$`(.+?)`\$", text):
        assert not re.search(r"<|\\\\|\\operatorname", formula), "GitHub mangles these"
        parser.parse(f"${formula.strip()}$")
    prose = re.sub(r"(?s)```.*?```|\$`.+?`\$|`.+?`", "", text)
    assert not re.search(r"\$|\\[a-z]|@@", prose)
    for line in re.findall(r"(?m)^\|.*", text):  # in a table, a bar would end the cell
        assert not any("|" in formula for formula in re.findall(r"\$`(.+?)`\$", line))


def test_the_parser_refuses_bad_tex():
    with pytest.raises(ValueError, match="Unknown symbol"):
        MathTextParser("path").parse(r"$\frac{\thetaa}{2$")


def test_the_primers_loop_runs(capsys):
    exec(snippet("primer.md", "gym.make"), {})
    assert 10 < float(capsys.readouterr().out) < 500


def test_every_picture_is_shown():
    text = "".join(path.read_text(encoding="utf-8") for path in PAGES)
    assert [x.name for x in ROOT.glob("docs/images/*") if f"images/{x.name}" not in text] == []


def test_the_pictures_are_small_and_can_be_redrawn(tmp_path):
    assert sum((ROOT / "docs/images" / file).stat().st_size for file in pictures.PICTURES) < 4e6
    result = python(ROOT / "tools/pictures.py", "landscape_pairs.png", "--out", tmp_path)
    assert (tmp_path / "landscape_pairs.png").exists(), result.stderr
