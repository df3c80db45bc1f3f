import json
from itertools import permutations, product

import gymnasium as gym
import numpy as np
import pytest
import self_play
import torch
from helpers import close, iterate, read_log, spy


def equilibrium(alpha):
    """Kuhn's (1950) family: the chance of a bet with the jack, the queen and the king."""
    chances = {"": [alpha, 0, 3 * alpha], "pb": [0, alpha + 1 / 3, 1]}
    chances |= {"p": [1 / 3, 0, 1], "b": [0, 1 / 3, 1]}
    return np.array([chances[moves][card] for card in range(3) for moves in self_play.TURNS])


@pytest.mark.parametrize("alpha", [0, 0.1, 1 / 3])
def test_an_equilibrium_cannot_be_exploited_and_costs_the_first_player_an_eighteenth(alpha):
    close(self_play.exploitability(equilibrium(alpha)), 0, 1e-12)
    close(self_play.game_value(equilibrium(alpha)), -1 / 18)


def test_known_exploitabilities():
    close(self_play.exploitability(np.full(12, 0.5)), 11 / 24)  # 1/2 in one seat, 5/12 in the other
    close(self_play.exploitability(np.zeros(12)), 1)  # every bet makes it fold


def test_no_policy_without_chance_is_exploitable_by_less_than_a_ninth():
    values = np.zeros((64, 64))
    for (i, first), (j, second) in product(enumerate(product([0, 1], repeat=6)), repeat=2):
        values[i, j] = self_play.game_value(np.ravel([first, second], "F"))
    assert (values.max(0).min() - values.min(1).max()) / 2 > 1 / 9


@pytest.mark.parametrize("actions", [(0, 0), (1, 0), (1, 1), (0, 1, 0), (0, 1, 1)])
def test_the_game_pays_the_losers_stake_and_shows_only_the_movers_card(actions):
    env = gym.make("Kuhn-v0")
    for cards in permutations(range(3)):
        env.reset()
        env.unwrapped.cards, stakes = cards, [1, 1]
        for t, action in enumerate(actions):
            stakes[t % 2] += action
            obs, reward, terminated, _, _ = env.step(action)
            assert terminated == (t == len(actions) - 1)
            assert terminated or (reward, obs // 4, obs % 2) == (0, cards[1 - t % 2], 1 - t % 2)
        assert reward == (
            stakes[1] if (stakes[0], cards[0]) > (stakes[1], cards[1]) else -stakes[0]
        )


def test_a_transition_leads_to_the_same_players_next_turn():
    env, rng = self_play.Kuhn(), np.random.default_rng(0)
    env.reset(seed=0)
    hand = self_play.play_hand(env, [np.zeros(12), np.ones(12)], rng)  # pass, bet, fold
    first, second = (4 * card for card in env.cards[:2])
    assert hand[0] == (first, 0, 0, first + 2, 0)
    assert [(*x[:3], x[4]) for x in hand[1:]] == [(second + 3, 1, 1, 1), (first + 2, 0, -1, 1)]
    next_q = torch.tensor([[-1.0, 0.5]] * 2)
    close(self_play.td_target(torch.tensor([0.0, 2.0]), torch.tensor([0, 1]), next_q), [0.5, 2])


@pytest.mark.parametrize(("size", "count"), [(1, 5), (3, 8), (4, 5)])
def test_every_item_is_as_likely_to_be_in_the_reservoir(size, count):
    rng, kept = np.random.default_rng(0), []
    for _ in range(1000):
        reservoir = np.full(size, -1)
        for item in range(count):
            self_play.offer(reservoir, item, item + 1, rng)
        kept += reservoir.tolist()
    close(np.bincount(kept) / 1000, np.full(count, size / count), 0.06)


def test_the_reservoir_gets_only_the_best_responses_moves(monkeypatch):
    offers = spy(monkeypatch, self_play, "offer")
    ((row, _),) = iterate(self_play, "Kuhn-v0", 1, eta=0.25, epsilon=0, batch_episodes=1000)
    assert {x.move[1] for x in offers} == {0}  # an untrained Q passes, where Π bets half the time
    assert [x.seen for x in offers] == list(range(1, len(offers) + 1))
    close(len(offers) / row["steps"], 0.25, 0.03)


def test_averaging_nears_an_equilibrium_and_the_policy_draws_at_random(monkeypatch):
    scored = spy(monkeypatch, self_play, "exploitability")
    *_, (row, policy) = iterate(self_play, "Kuhn-v0", 60, batch_episodes=200, eta=0.5)
    assert row["exploitability"] < 0.1
    close([np.mean([policy(obs) for _ in range(1000)]) for obs in range(12)], scored[-1].bets, 0.06)


def test_plain_self_play_yields_its_best_response():
    *_, (_, policy) = iterate(
        self_play, "Kuhn-v0", 10, average=False, epsilon=0.3, batch_episodes=300
    )
    assert {policy(1) for _ in range(20)} == {0}  # the jack folds
    assert {policy(9) for _ in range(20)} == {1}  # the king calls


def test_one_hot_observations_give_the_same_run():
    config = self_play.Config(batch_episodes=50)
    row, policy = next(self_play.train(gym.make("Kuhn-v0"), config))
    again, twin = next(self_play.train(self_play.make_env(config), config))
    assert row == again
    assert [policy(obs) for obs in range(12)] == [twin(obs) for obs in np.eye(12)]
    for bad in [-1, 12, np.arange(4), np.arange(12)]:
        with pytest.raises(ValueError, match="observation"):
            policy(bad)


def test_a_resumed_run_keeps_its_reservoir():
    config, env = self_play.Config(batch_episodes=50), gym.make("Kuhn-v0")
    _, first = next(self_play.train(env, config))
    _, later = next(self_play.train(env, config, first.state()))
    assert 0 < first.seen < later.seen and not first.reservoir[first.seen :].any()
    close(later.reservoir[: first.seen], first.reservoir[: first.seen])


def test_a_run_is_scored_by_its_exploitability(no_pictures):
    folder = self_play.run(self_play.Config(steps=300, batch_episodes=50, eval_every=1))
    rows = read_log(folder)
    exploitabilities = np.array([float(row["exploitability"]) for row in rows])
    close([float(row["eval_return"]) for row in rows], -exploitabilities)
    close(json.loads((folder / "score.json").read_text())["mean"], -exploitabilities.min())
    assert self_play.load_policy(folder)(11) in (0, 1)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (gym.wrappers.TimeLimit(self_play.Kuhn(), 2), "a hand was cut short"),
        (gym.wrappers.TransformReward(self_play.Kuhn(), lambda _: np.nan), "returned NaN"),
    ],
)
def test_a_faulty_game_is_named(env, words):
    with pytest.raises(ValueError, match=words):
        next(self_play.train(env, self_play.Config()))


def test_a_transition_that_is_learned_from_twice_is_one_step(monkeypatch):
    play_hand, moves = self_play.play_hand, spy(monkeypatch, self_play.Kuhn, "step")
    monkeypatch.setattr(self_play, "play_hand", lambda *args: 2 * play_hand(*args))
    row, _ = next(self_play.train(self_play.Kuhn(), self_play.Config(batch_episodes=20)))
    assert row["steps"] == len(moves)
