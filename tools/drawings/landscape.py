"""Hill climbing, CEM, ARS and ES on one landscape of two weights, with several peaks."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import cem
import numpy as np
from drawings.style import BLUE, GREY, ORANGE, panels
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from numpy import ndarray as Array
from PIL import Image

import ars
import hill_climbing
import openai_es

START = np.array([-2.5, -2.0])
# Each hill's centre, height and width. The first is the wide one that the others stand on.
HILLS = [
    ((0.6, 0.2), 55, 2.4),
    ((1.5, 1.2), 50, 0.6),
    ((-1.5, -1.2), 45, 0.35),  # high but narrow: it holds a climber, and a blur removes it
    ((-0.3, -0.4), 18, 0.35),
    ((-2.0, 1.0), 28, 0.4),
    ((1.2, -1.9), 25, 0.4),
]
AXIS = np.linspace(-3.5, 3.5, 141)
GRID = np.stack(np.meshgrid(AXIS, AXIS), axis=-1)
LEVELS = np.linspace(0, 100, 16)  # a shade means the same height on every map
SAMPLES, ITERATIONS = 12, 30  # the same budget for every search
NARROW, MEDIUM, WIDE, TOO_WIDE = 0.1, 0.8, 2.0, 3.0  # sizes of noise
EXTRA_NOISE = 0.5  # CEM's z
SEEDS, SHOWN = range(100, 200), 10  # a title counts all the runs, and a map shows the first few
NEAR = 0.5  # a run that ends this close to TOP is near the star
STEP: dict[str, Any] = {"arrowstyle": "-|>", "lw": 2, "color": "k", "shrinkA": 0, "shrinkB": 0}


class Iteration(NamedTuple):
    samples: Array
    kept: Array  # True for each sample that was kept, or ranked high
    theta: Array  # after the update
    sigma: Array | float  # likewise


Search = Iterator[Iteration]


def height(theta: Array) -> Array:
    """The return J, for weights in the last axis. It has no luck in it."""
    x, y = theta[..., 0], theta[..., 1]
    bumps = [h * np.exp(-((x - c[0]) ** 2 + (y - c[1]) ** 2) / (2 * w**2)) for c, h, w in HILLS]
    return np.sum(bumps, axis=0)


TOP = GRID.reshape(-1, 2)[height(GRID).argmax()]


def blurred(theta: Array, sigma: float) -> Array:
    """F, the mean of J around θ. A Gaussian hill stays one: its variance grows by σ²."""
    total = np.zeros(theta.shape[:-1])
    for centre, peak, width in HILLS:
        variance = width**2 + sigma**2
        distance = np.sum((theta - centre) ** 2, axis=-1)
        total += peak * width**2 / variance * np.exp(-distance / (2 * variance))
    return total


def climbing(seed: int, sigma: float, adaptive: bool = False) -> Search:
    theta, rng = START, np.random.default_rng(seed)
    while True:
        samples = hill_climbing.perturb(theta, sigma, SAMPLES, rng)
        score, scores = float(height(theta)), height(samples)
        theta = hill_climbing.climb(theta, score, samples, scores)
        if adaptive:
            sigma = hill_climbing.next_sigma(sigma, scores.max() > score, hill_climbing.Config())
        yield Iteration(samples, (samples == theta).all(axis=1), theta, sigma)


def cross_entropy(seed: int, noise: float, extra_noise: float = EXTRA_NOISE) -> Search:
    theta, sigma, rng = START, np.full(2, noise), np.random.default_rng(seed)
    while True:
        samples = cem.perturb(theta, sigma, SAMPLES, rng)
        elite = cem.select(samples, height(samples), 3)
        theta, sigma = cem.refit(elite, extra_noise)
        yield Iteration(samples, np.isin(samples[:, 0], elite), theta, sigma)


def random_search(seed: int, noise: float) -> Search:
    theta, rng = START, np.random.default_rng(seed)
    while True:
        directions = rng.standard_normal((SAMPLES // 2, 2))
        samples = theta + noise * np.stack([directions, -directions], axis=1)
        best = height(samples).max(axis=1)
        theta = theta + ars.ars_step(directions, height(samples), SAMPLES // 4, 0.15)
        yield Iteration(samples.reshape(-1, 2), (best > np.median(best)).repeat(2), theta, noise)


def evolution(seed: int, sigma: float) -> Search:
    theta, moments, rng = START, np.zeros((2, 2)), np.random.default_rng(seed)
    for t in count(1):
        epsilons = rng.standard_normal((SAMPLES // 2, 2))
        samples = theta + sigma * np.stack([epsilons, -epsilons], axis=1)
        utilities = openai_es.centred_ranks(height(samples))
        d = openai_es.descent_gradient(openai_es.es_gradient(epsilons, utilities, sigma), theta, 0)
        step, moments = openai_es.adam_step(d, moments, t, 0.2)
        theta = theta + step
        yield Iteration(samples.reshape(-1, 2), utilities.ravel() > 0, theta, sigma)


def track(search: Search) -> Array:
    """θ at the start, and after each iteration."""
    return np.array([START, *(x.theta for x in islice(search, ITERATIONS))])


def successes(tracks: list[Array]) -> str:
    reached = sum(np.linalg.norm(x[-1] - TOP) < NEAR for x in tracks)
    return f"{reached} of {len(tracks)} runs end near the star"


def draw_map(axes: Axes, title: str, sigma: float = 0) -> None:
    """The landscape from above, darker where it is higher."""
    heights = blurred(GRID, sigma)
    axes.contourf(AXIS, AXIS, heights, LEVELS, cmap="Greys", vmin=0, vmax=170)
    axes.contour(AXIS, AXIS, heights, LEVELS, colors="0.55", linewidths=0.4)
    axes.plot(*TOP, "*", mfc="white", mec="k", ms=13, zorder=5, label="highest return")
    axes.set(title=title, xlabel="first weight", ylabel="second weight", aspect="equal")
    axes.set(xlim=AXIS[[0, -1]], ylim=AXIS[[0, -1]])


def draw_runs(axes: Axes, title: str, searches: list[Search], sigma: float = 0) -> None:
    tracks = [track(search) for search in searches]
    draw_map(axes, f"{title}\n{successes(tracks)}", sigma)
    shown = np.array(tracks[:SHOWN])
    axes.plot(*shown.T, color=BLUE, lw=0.9, alpha=0.7)[0].set_label("path of θ")
    axes.plot(*START, "ks", label="start")
    axes.plot(*shown[:, -1].T, "o", mfc=ORANGE, mec="k", zorder=6, ms=5, label="end of a run")


def draw_samples(axes: Axes, iteration: Iteration, kept: str) -> None:
    axes.plot(*iteration.samples[~iteration.kept].T, "o", mfc="white", mec="0.3", label="sample")
    axes.plot(*iteration.samples[iteration.kept].T, "o", mfc=ORANGE, mec="k", label=kept)


def add_legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)


def stuck(path: Path) -> None:
    """The landscape from the side, and hill climbing with three kinds of noise."""
    figure, (flat, *maps) = panels(2, 2, (8.8, 9.2))
    flat.remove()
    side: Any = figure.add_subplot(2, 2, 1, projection="3d", elev=28, azim=-62)
    side.plot_surface(*np.moveaxis(GRID, -1, 0), height(GRID), color="0.9", rcount=101, ccount=101)
    side.set(xlabel="first weight", ylabel="second weight", zlabel="return")
    side.set_title("The landscape, from the side")
    side.set_box_aspect(None, zoom=0.9)
    kinds = {
        f"Small noise: σ = {NARROW}": (NARROW, False),
        f"Large noise: σ = {WIDE:g}": (WIDE, False),
        f"Adaptive noise: σ starts at {MEDIUM}": (MEDIUM, True),
    }
    for axes, (title, kind) in zip(maps, kinds.items()):
        draw_runs(axes, title, [climbing(seed, *kind) for seed in SEEDS])
    add_legend(figure, maps[0])
    figure.savefig(path)


def collapse(path: Path) -> None:
    """CEM's Gaussian in the first iterations of one run, without extra noise and with it."""
    figure, all_axes = panels(2, 4, (10, 6.2), sharex=True, sharey=True)
    for row, z in zip([all_axes[:4], all_axes[4:]], [0, EXTRA_NOISE]):
        run = list(islice(cross_entropy(SEEDS[0], MEDIUM, z), ITERATIONS))
        gaussians = [(START, np.full(2, MEDIUM)), *((x.theta, x.sigma) for x in run)]
        for axes, i in zip(row, [0, 1, 9, ITERATIONS - 1]):
            theta, sigma = gaussians[i]
            width, depth = 4 * np.broadcast_to(sigma, 2)
            draw_map(axes, f"z = {z}, iteration {i + 1}")
            draw_samples(axes, run[i], "elite")
            ring = Ellipse(tuple(theta), width, depth, fill=False, ec=BLUE, lw=2, label="θ ± 2σ")
            axes.add_patch(ring)
            axes.label_outer()
        tracks = [track(cross_entropy(seed, MEDIUM, z)) for seed in SEEDS]
        row[-1].yaxis.set_label_position("right")
        row[-1].set_ylabel(successes(tracks).replace(" near", "\nnear"))
    add_legend(figure, all_axes[0])
    figure.savefig(path)


def pairs(path: Path) -> None:
    """One ARS step from three directions that were chosen to be easy to see."""
    theta, noise = np.array([0.3, 1.3]), 0.6
    directions = np.array([[1.0, 0.6], [-0.8, 0.8], [0.05, 1.1]])
    samples = theta + noise * np.stack([directions, -directions], axis=1)
    returns = height(samples)
    figure, (left, right) = panels(1, 2, (9, 4.7), sharex=True, sharey=True)
    draw_map(left, "Play both sides of each direction")
    draw_map(right, "Add the directions, each times its difference")
    box = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none"}
    for direction, ends, (plus, minus) in zip(directions, samples, returns):
        left.plot(*ends.T, "o-", color=BLUE, mfc="white")
        for end, value in zip(ends, (plus, minus)):
            left.text(*(theta + 1.25 * (end - theta)), f"{value:.0f}", ha="center", bbox=box)
        tip = theta + 0.6 * (plus - minus) * direction / (len(directions) * returns.std())
        right.annotate("", tip, theta, arrowprops=STEP | {"color": BLUE, "lw": 1.5})
    step = ars.ars_step(directions, returns, len(directions), 0.6)
    right.annotate("", theta + step, theta, arrowprops=STEP)
    right.plot([], [], color=BLUE, marker=">", label="one direction's part")
    right.plot([], [], "k", lw=2, marker=">", label="the step: their sum")
    for axes in (left, right):
        axes.plot(*theta, "ks", label="θ")
        axes.set(xlim=(-0.9, 2), ylim=(0, 2.6))
        axes.label_outer()
    add_legend(figure, right)
    figure.savefig(path)


def blur(path: Path) -> None:
    """The true return beside two blurred ones: along a line, and as maps with ES's paths."""
    figure, all_axes = panels(2, 3, (11.4, 7), height_ratios=[1, 1.9])
    along = np.linspace(-0.15, 1.45, 300)
    line = START + along[:, None] * (TOP - START)
    for cut, axes, sigma in zip(all_axes[:3], all_axes[3:], [NARROW, MEDIUM, TOO_WIDE]):
        cut.plot(along, height(line), color=GREY, lw=3, label="true return J")
        cut.plot(along, blurred(line, sigma), "--", color=BLUE, label="blurred return F")
        cut.set(title=f"σ = {sigma:g}", ylabel="return", ylim=(0, 105))
        cut.set_xticks([0, 1], ["start", "highest peak"])
        searches = [evolution(seed, sigma) for seed in SEEDS]
        if sigma == NARROW:  # F is almost J here
            draw_runs(axes, "The true return J, from above", searches)
        else:
            draw_runs(axes, "The blurred return F, from above", searches, sigma)
        axes.title.set_fontsize(10.5)
    all_axes[0].legend(loc="lower center", frameon=False)
    add_legend(figure, all_axes[3])
    figure.savefig(path)


SEARCHES: dict[str, Callable[[int, float], Search]] = {
    "Hill climbing: move to the best": climbing,
    "CEM: refit to the best three": cross_entropy,
    "ARS: use the best three pairs": random_search,
    "ES: use the ranks of all": evolution,
}


def animate(path: Path) -> None:
    """The first seed's run of each search, at the same noise."""
    figure, all_axes = panels(2, 2, (7.6, 8.4), sharex=True, sharey=True)
    runs = [list(islice(search(SEEDS[0], MEDIUM), ITERATIONS)) for search in SEARCHES.values()]
    for axes, (title, search) in zip(all_axes, SEARCHES.items()):
        draw_map(axes, f"{title}\n{successes([track(search(seed, MEDIUM)) for seed in SEEDS])}")
        axes.title.set_fontsize(10.5)
        axes.label_outer()
    canvas, heading = FigureCanvasAgg(figure), figure.suptitle("")
    frames: list[Image.Image] = []
    for i in range(ITERATIONS):
        for axes, run in zip(all_axes, runs):
            for old in [*axes.lines[1:], *axes.texts]:  # all but the map and its star
                old.remove()
            so_far = np.array([START, *(x.theta for x in run[: i + 1])])
            axes.plot(*so_far[:-1].T, ".-", color=BLUE, lw=1, ms=4, label="path of θ")
            draw_samples(axes, run[i], "kept, or ranked high")
            axes.plot([], [], "k", lw=2, marker=">", label="step")
            axes.annotate("", so_far[-1], so_far[-2], arrowprops=STEP)
        heading.set_text(f"Iteration {i + 1} of {ITERATIONS}. Darker is higher.")
        if not frames:
            add_legend(figure, all_axes[0])
        canvas.draw()
        figure.set_layout_engine("none")  # or else the panels would move between frames
        frames.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    palette = frames[0].quantize(64, Image.Quantize.FASTOCTREE)
    first, *rest = (x.quantize(palette=palette, dither=Image.Dither.NONE) for x in frames)
    first.save(path, save_all=True, append_images=rest, duration=700, loop=0)
