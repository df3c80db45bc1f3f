import math

import me_es
import numpy as np
import pytest
from helpers import close, final_state
from hypothesis import given
from hypothesis import strategies as st

EMPTY = {"elites": np.zeros((0, 1)), "behaviours": np.zeros((0, 2)), "returns": np.zeros(0)}


def test_cells_do_not_straddle_zero():
    close(me_es.cell_of(np.array([-0.6, -0.1, 0.1, 0.5]), 0.5), [-2, -1, 0, 1])


@given(st.integers(0, 10**6))
def test_the_archive_holds_the_first_best_of_each_cell(seed):
    rng, archive, expected = np.random.default_rng(seed), EMPTY, {}
    for i, (behaviour, score) in enumerate(zip(rng.normal(size=(40, 2)), rng.integers(5, size=40))):
        archive = me_es.offer(archive, np.array([i]), behaviour, score, 1.0)
        cell = tuple(map(math.floor, behaviour))
        if score > expected.get(cell, [0, -1])[1]:
            expected[cell] = [i, score, *behaviour]
    got = np.column_stack([archive[name] for name in ["elites", "returns", "behaviours"]])
    assert sorted(got.tolist()) == sorted(expected.values())


def test_novelty_by_hand():
    archived, behaviours = np.array([[0.0, 0], [3, 4], [0, 13]]), np.array([[0.0, 0], [0, 4]])
    close(me_es.novelty(behaviours, archived, 2), [2.5, 3.5])
    close(me_es.novelty(behaviours, archived, 10), [6, 16 / 3])


def test_picking_the_best_or_in_proportion_to_novelty():
    archive = {"behaviours": np.array([[0.0], [1], [3], [6], [10], [15], [21]])}
    archive["returns"], rng = np.array([5, 9, 1, 8, 0, 0, 0]), np.random.default_rng(0)
    for explore, weights in [(False, [0, 1, 1, 2, 0, 0, 0]), (True, [0, 0, 2, 3, 4, 5, 6])]:
        picks = [me_es.pick(archive, explore, 1, rng) for _ in range(3000)]
        close(np.bincount(picks, minlength=7) / 3000, np.divide(weights, sum(weights)), 0.025)


@pytest.mark.parametrize(("method", "episodes"), [("es", 4 * (6 + 2)), ("plain", 4 * 2)])
def test_every_episode_is_counted_and_the_archive_only_improves(method, episodes):
    config = me_es.preset("Wall-v0", method=method, steps=5000, offers=4, pairs=3, repeats=2)
    rows = [row for row, _ in me_es.train(config)]
    assert rows[1]["episodes"] - rows[0]["episodes"] == episodes
    assert all(row["steps"] == 50 * row["episodes"] for row in rows)
    assert (np.diff([[row["cells"], row["top_return"]] for row in rows], axis=0) >= 0).all()
    if method == "es":
        assert [row["aim"] for row in rows[:3]] == ["return", "novelty", "return"]


def test_the_behaviour_is_the_very_last_observation():
    close(final_state(me_es, "Counter-v0", steps=1, descriptor=[0])["behaviours"], [[3]])


@pytest.mark.parametrize("descriptor", [(), (2,), (-1,)])
def test_a_bad_descriptor_is_named(descriptor):
    with pytest.raises(ValueError, match="--descriptor"):
        next(me_es.train(me_es.Config(descriptor=descriptor)))


def test_gets_round_the_wall_and_draws_the_archive():
    folder = me_es.run(me_es.preset("Wall-v0", goal=-250, eval_every=1, eval_episodes=2))
    assert me_es.load(folder)[1]["best_return"] >= -250 and (folder / "archive.png").exists()
