"""Compare on run folders as they are really left."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from comparison.runs import read_runs
from helpers import ROOT
from made_up_runs import (
    HEADER,
    KIND,
    SCORE,
    SEEDS,
    SPREAD,
    STEPS,
    attempt,
    cells,
    command,
    make_minimal_run,
    make_run,
    stop,
    write_columns,
)
from runfolder.scripts import released
from runfolder.settings import IMPLIED

pytestmark = pytest.mark.usefixtures("in_empty_folder")
LOG = HEADER + "1,100,2,0.5,1.5,2.25,elite\n2,200,4,1.0,,,\n3,300,6,1.5,3.5,7.75,\n"


@pytest.mark.parametrize(
    "folder", ["format_1", "format_1_first", "no_checkpoint", "no_checkpoint_first"]
)
def test_stored_runs_of_earlier_releases_are_compared(folder):
    folders = [path.parent for path in (ROOT / "tests/stored" / folder).glob("*/config.json")]
    rows = cells(command(*folders).out, SEEDS, SCORE, KIND)
    assert len(rows) == len(folders) > 0
    for seeds, score, kind in rows:
        assert seeds == "1" and np.isfinite(float(score)) and kind.startswith("estimate")


def test_a_students_file_goes_by_its_own_name():
    make_run("a", [1], file="ars")
    make_run("b", [1])  # the first release did not save the file's name
    make_run("c", [1], file="mine")
    make_minimal_run("d", [1], file="pg")
    make_minimal_run("e", [1], file="mine")
    labels = ["ars", "mine.py (ars)", "pg.py", "mine.py (minimal/ars)"]
    assert cells(command("*").out, 1) == [[label] for label in labels]


def test_one_id_from_two_modules_is_two_groups():
    for name in ["alice", "bob"]:
        make_run(name, [1], env=f"{name}:Toy-v0", seed=0)
    assert cells(command("*").out, 1) == [["ars env=alice:Toy-v0"], ["ars env=bob:Toy-v0"]]


def test_files_of_one_name_go_by_their_folders():
    for name in ["alice", "bob"]:
        folder = make_run(name, [1], seed=0, file="my")
        (folder / "source.txt").write_text(f"/home/{name}/my.py\n")
    assert cells(command("*").out, 1) == [["alice/my.py"], ["bob/my.py"]]


@pytest.mark.parametrize(
    ("settings", "groups"),
    [
        (dict(script="ppo"), 2),
        (dict(script="ppo", pool="max"), 2),
        (dict(script="ars", pool="thread"), 1),
        (dict(script="multipoint", join_share=1.0), 1),
        (dict(script="multipoint", join_share=0.5), 2),
        (dict(script="async_reinforce", pool="process"), 2),
    ],
)
def test_workers_make_groups_unless_they_change_only_the_speed(settings, groups):
    for workers in [1, 4]:
        make_run(f"run{workers}", [1], workers=workers, **settings)
    words = [" workers=1", " workers=4"] if groups == 2 else [""]
    assert cells(command("*").out, 1) == [[settings["script"] + x] for x in words]


def test_each_version_of_a_script_is_a_group_and_every_release_is_the_original():
    codes = dict(a="bb" * 8, b=released()["ars"][0], c=released()["ars"][-1], d=None, e="aa" * 8)
    for time, (name, code) in enumerate(codes.items()):
        os.utime(make_run(name, [1], code=code) / "progress.csv", (time, time))
    make_run("f", [1])
    make_run("g", [1], script="ppo", code="cc" * 8)
    out = command("*").out
    rows = [["ars code=bbbbbb", "1"], ["ars code=original", "4"], ["ars code=aaaaaa", "1"]]
    assert cells(out, 1, SEEDS) == [*rows, ["ppo", "1"]]
    assert "Oldest runs first: code=bbbbbb, code=original, code=aaaaaa." in out


def test_a_finished_run_of_other_code_replaces_nothing():
    make_run("a", [9], steps=200, seed=0, code="aa" * 8)
    make_run("b", [9, 9], score=1, seed=0, code="bb" * 8)
    assert cells(command("*").out, SEEDS) == [["1 (1 unfinished)"], ["1"]]


def test_runs_started_by_hand_are_split_at_the_last_edit_of_the_environment():
    Path("my_env.py").write_text("raise SystemExit('compare imports nothing')")
    os.utime("my_env.py", (20, 20))
    for name, time in dict(ars1=10, ars2=11, ars3=30, ppo1=31).items():
        folder = make_run(name, [1], script=name[:3], env="my_env:Mine-v0")
        os.utime(folder / "config.json", (time, time))
    assert cells(command("ars*", "ppo*").out, 1, SEEDS) == [
        ["ars env_code=before-edit", "2"],
        ["ars env_code=after-edit", "1"],
        ["ppo env_code=after-edit", "1"],
    ]
    assert cells(command("ars1", "ars2").out, 1) == [["ars"]]


@pytest.mark.parametrize("rows", [None, 0, 1, 2])
def test_what_an_interrupted_resume_left_is_no_seed(rows):
    stop(make_run("old", [1, 2], steps=300, seed=0), KeyboardInterrupt())
    Path("old/source.txt").write_text("/home/alice/ars.py")
    make_run("leftover", [1, 2][: rows or 0], steps=900, seed=0)
    if rows is None:
        Path("leftover/progress.csv").unlink()
    out, errors, _ = command("*")
    assert cells(out, SEEDS, STEPS) == [["1 (1 unfinished)", "200"]]
    assert "Skipped leftover: " in errors


def test_a_seed_that_diverged_before_its_first_new_row_is_counted():
    make_run("a-seed0", [1, 1], score=1, seed=0)
    stop(make_run("a-seed1", [9], steps=200, seed=1))
    for name in ["a-seed1-try2", "a-seed2", "b-seed0"]:
        Path(name).mkdir()
        Path(name, "error.txt").write_text("ValueError: the weights diverged")
    out, errors, _ = command("*", "--out", "figure.svg", "--threshold", 1)
    assert cells(out, SEEDS, SPREAD) == [["3 (2 diverged)", "diverged to 1.00"]]
    assert "Skipped b-seed0: it diverged before its first row" in errors


@pytest.mark.parametrize("script", IMPLIED)
def test_a_setting_that_an_older_run_lacks_does_not_split_its_group(script):
    make_run("old", [1], script=script, resume=None)
    make_run("new", [1], script=script, **IMPLIED[script])
    assert cells(command("*").out, 1, SEEDS) == [[script, "2"]]


def test_repeats_of_one_seed_count_once():
    for time, (name, score) in enumerate(dict(b=1, a=2).items()):
        make_run(name, [0], score, seed=0, out=name)
        os.utime(f"{name}/progress.csv", (time, time))
    out, errors, _ = command("*")
    assert cells(out, SEEDS, SCORE) == [["1", "2.00"]]
    assert "Skipped b" in errors and "scores differ" in errors


@pytest.mark.parametrize(
    ("first", "second", "seeds"),
    [
        (dict(evaluations=[9]), dict(score=5), "1"),
        (dict(evaluations=[9, 9, 9]), dict(score=5), "1"),  # killed while it was being scored
        (dict(evaluations=[9]), dict(steps=400), "1 (1 unfinished)"),
        (dict(evaluations=[9], steps=200), dict(score=5), "1"),  # resumed with a larger budget
    ],
)
def test_a_run_that_was_carried_on_counts_once(first, second, seeds):
    make_run("a-try2", [9, 9, 5], **dict(seed=0, out="a-try2") | second)
    make_run("a", **dict(seed=0, out="a", steps=second.get("steps", 300)) | first)
    out, errors, _ = command("*")
    assert cells(out, SEEDS, STEPS, SCORE) == [[seeds, "300", "5.00"]] and "Skipped a:" in errors


@pytest.mark.parametrize("cut", ["3,30", "3,300,1.5,3.5,-", "3,300,1.5,3.5,-1", "3,300,1.5,3.5,"])
def test_a_killed_runs_cut_line_is_left_out(cut):
    log = "iteration,steps,seconds,train_return,eval_return\n1,100,0.5,,\n2,200,1,1,-12\n"
    (make_run("a", [], steps=900) / "progress.csv").write_text(log + cut)
    assert cells(command("a").out, SEEDS, STEPS, SCORE) == [["1 (1 unfinished)", "200", "-12.00"]]


@pytest.mark.parametrize(
    ("script", "returns", "losses", "diverged"),
    [
        ("minimal/ars", "5 nan nan", "1 1 1", True),
        ("minimal/ars", "5 6 -inf", "1 1 1", True),
        ("minimal/dqn", "5 5 5", "nan nan 1", False),  # it is warming up
        ("minimal/dqn", "5 5 5", "1 nan nan", True),
        ("minimal/ppo", "5 nan nan nan", "1 1 1 1", False),  # it no longer falls over
        ("minimal/ppo", "5 nan nan nan", "1 nan nan nan", True),
        ("ppo", "5 _ _ _", "1 1 _ _", False),
        ("ppo", "5 6 7 inf", "1 1 1 1", True),
    ],
)
def test_a_run_that_ends_in_nan_is_marked(script, returns, losses, diverged):
    returns, losses = ([x.strip("_") for x in text.split()] for text in (returns, losses))
    write_columns(make_run("a", returns, script=script), train_return=returns, loss=losses)
    out, errors, _ = command("a")
    assert cells(out, SEEDS) == [["1 (1 diverged)" if diverged else "1"]]
    assert ("a diverged" in errors) == diverged


@pytest.mark.parametrize(("episodes", "seeds"), [(1, "1"), (2, "1 (1 diverged)")])
def test_a_return_of_nan_is_healthy_if_no_episode_ended(episodes, seeds):
    folder = make_run("a", [1, 1], script="ppo")
    columns = dict(train_return=[5, "nan"], explained_variance=[1, "nan"])
    write_columns(folder, episodes=[1, episodes], **columns)
    assert cells(command("a").out, SEEDS) == [[seeds]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "\n" + LOG.replace("\n", "\n,,,,,,\n\n"),
        LOG.replace("\n", ",\n").replace("2.25", '"2.25"').replace(",", ", ", 3),
        LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", "\t").replace(".", ","),
        LOG.rstrip(),
        "sep=;\nMy run\n" + LOG.replace(",", ";"),
        re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', LOG),
        HEADER + "".join(reversed(LOG.splitlines(keepends=True)[1:])),
    ],
)
def test_a_log_that_a_spreadsheet_saved_reads_the_same(text):
    (make_run("a", [0, 0, 0]) / "progress.csv").write_bytes(text.encode())
    log = read_runs([Path("a")])[0][0].log
    np.testing.assert_equal(
        [log["steps"], log["eval_return"]], [[100, 200, 300], [2.25, np.nan, 7.75]]
    )


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("progress.csv", LOG.replace(",", ";").replace("300", "3.000"), "digit grouping"),
        ("progress.csv", LOG.replace(",", ";").replace("7.75", "7,750"), "line 4: eval_return"),
        ("progress.csv", LOG.replace("2.25", '"2,25"'), "decimal commas"),
        ("progress.csv", LOG.replace("2.25", "2,25"), "decimal commas"),
        ("progress.csv", LOG.encode("utf-16"), "UTF-8"),
        ("progress.csv", LOG[:-9], "line 4"),
        ("progress.csv", "", "no rows"),
        ("score.json", '{"mean": 1', "score.json: not valid JSON"),
        ("score.json", '{"mean": "1,5"}', 'mean is "1,5", and not a number'),
        ("score.json", '{"mean": true}', "mean is true"),
        ("score.json", '{"std": 1}', "it has no mean"),
        ("score.json", "[1]", "JSON object"),
        ("code.json", '{"env_imports": 1}', "code.json: it does not hold the hashes"),
    ],
)
def test_an_unreadable_file_is_named_and_the_rest_are_compared(file, content, cause):
    make_run("good", [1])
    content = content.encode() if isinstance(content, str) else content
    (make_run("bad", [1], score=1) / file).write_bytes(content)
    out, errors, stopped = attempt("good", "bad")
    assert cause in errors and "| ars | 1 " in out and "left out" in stopped


@pytest.mark.parametrize(
    "odd", [{"env_kwargs": {"g": 1}}, {"env_kwargs": "[1]"}, {"env": None}, {"steps": "300"}]
)
def test_an_odd_config_is_skipped_with_a_note(odd):
    make_run("good", [1], seed=[1])
    make_run("odd", [1], **odd)
    out, errors, stopped = attempt("*")
    assert next(iter(odd)) in errors and "| ars | 1 " in out and "left out" in stopped


def test_the_old_benchmarks_notes_are_no_score():
    (make_run("a", [4]) / "score.json").write_text(json.dumps({"return": 99, "memory": 5}))
    assert cells(command("a").out, SCORE, KIND) == [["4.00", "estimate: last tenth of eval_return"]]


def test_tensorboard_export():
    event = pytest.importorskip("tensorboard.compat.proto.event_pb2").Event
    make_run("a", [1, "", 4])
    for _ in range(2):
        command("a", "--tensorboard", "board")
    (file,) = Path("board/a").iterdir()
    data, points = file.read_bytes(), []
    while data:  # a record is its length (8 bytes), a checksum (4), the event, a checksum (4)
        size = int.from_bytes(data[:8], "little")
        record, data = event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(record.step, x.simple_value) for x in record.summary.value if "eval" in x.tag]
    assert points == [(100, 1), (300, 4)]
