"""Fits perfmodel/data/fused_moe.toml, after scoring the same fit on held-out layers. Needs JAX.

python -m benchmarks.fit_moe WHEELS TABLES

WHEELS holds the wheels of the releases that `moe_rows` and `perfmodel.moe.frameworks` name, from
`pip download --no-deps`. TABLES holds aiconfigurator's `moe_perf` tables, named like
`h200_sxm_moe_vllm_0.19.0.parquet`.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tomli_w
from jax.flatten_util import ravel_pytree

from benchmarks import moe_rows
from benchmarks.moe_rows import Case, Evidence
from perfmodel import resources
from perfmodel.moe.frameworks import FRAMEWORKS
from perfmodel.physics import fused, fused_moe
from perfmodel.physics.fused import KernelModel
from perfmodel.physics.quantities import Constant, Constants
from perfmodel.physics.tracing import Array
from perfmodel.training.metrics import geometric_mean, pick_shares

# What a release's other kernels add to a whole layer. None of this ships.
_OTHER_KERNELS = {
    "fixed_us": Constant(15, 2, 40),
    "quantising_us": Constant(5, 0.1, 30),
    "streaming": Constant(1.2, 0.5, 5),
    "row_us": Constant(1e-3, 1e-5, 1e-2),
    "throttling": Constant(0.15, 0.001, 0.6),  # These rows ran under sustained load.
}
_CONSTANTS = {
    **fused_moe.CONSTANTS,
    **{f"{name} {r}": bounds for name, bounds in _OTHER_KERNELS.items() for r in moe_rows.RELEASES},
    # A rival slower by so much wins e times less often: in most files, and in the noisy ones.
    "near": Constant(0.02, 0.004, 0.1),
    "far": Constant(0.08, 0.02, 0.5),
}
_GUESS, _LOW, _HIGH = np.log(np.array(list(_CONSTANTS.values()))).T
_START = np.log((_GUESS - _LOW) / (_HIGH - _GUESS))
_HIDDEN, _DECAY, _STEPS = 24, 8.0, 500
# Of each kind of evidence: the contests in a step, the rows of each, and a contest's weight.
_SAMPLES = {
    "dense": (48, 30, 1),
    "grouped": (128, 14, 1),
    "layers": (160, 3, 0.25),
    "tiles": (64, 64, 1),
    "groups": (64, 4, 1),
}

Parameters = dict[str, Any]


class Sample(NamedTuple):
    """Arrays of contests by rows. A winner comes first in its contest."""

    cases: Case
    real: Array  # 0 for padding.
    measured_us: Array
    source: Array
    has_down: Array


def _constants(free: Array) -> Constants:
    values = jnp.exp(_LOW + (_HIGH - _LOW) * jax.nn.sigmoid(free))
    return dict(zip(_CONSTANTS, values, strict=True))


def _fitted(p: Parameters) -> KernelModel:
    return KernelModel(_constants(p["free"]), p["weights"], p["biases"], 0.25 * p["outputs"])


def _others_us(case: Case, source: Array, c: Constants) -> Array:
    own = {n: jnp.stack([c[f"{n} {r}"] for r in moe_rows.RELEASES])[source] for n in _OTHER_KERNELS}
    tokens, rows, scaled = case.routing.tokens, case.routing.rows, case.tiles.scaled
    hidden, width = case.down.n, case.down.k
    moved = rows * (6 * width + 2 * hidden) + 2 * tokens * hidden
    moved += scaled * 3 * (tokens * hidden + rows * width)
    return (
        own["fixed_us"]
        + own["quantising_us"] * scaled
        + own["streaming"] * moved / (case.gpu.dram_gbps * 1e3)
        + own["row_us"] * rows
        + own["throttling"] * 6 * rows * width * hidden / case.up.peak_flop_per_us
    )


def _times_us(p: Parameters, samples: dict[str, Sample]) -> dict[str, Array]:
    """All products go through the physics together, so that JAX compiles it once."""
    parts = [(product, *s.cases[2:]) for s in samples.values() for product in s.cases[:2]]
    joined = jax.tree.map(lambda *arrays: jnp.concatenate([x.ravel() for x in arrays]), *parts)
    model = _fitted(p)
    with mock.patch.object(fused_moe, "np", jnp), mock.patch.object(fused, "np", jnp):
        flat = model.estimate(*joined).time_us
    times, start = {}, 0
    for kind, s in samples.items():
        up, down = flat[start : start + 2 * s.real.size].reshape(2, *s.real.shape)
        times[kind], start = up + s.has_down * down, start + 2 * s.real.size
    times["layers"] += _others_us(
        samples["layers"].cases, samples["layers"].source, model.constants
    )
    return times


def _robust(error: Array, scale: float) -> Array:
    return 2 * jnp.log1p((error / scale) ** 2 / 3)


def _shapes_loss(times_us: Array, s: Sample) -> Array:
    """Errors within a shape, which decide picks, apart from its level. Fast rows count most."""
    weights = s.real * (s.measured_us.min(1, keepdims=True) / s.measured_us) ** 2
    errors = jnp.log(times_us / s.measured_us)
    level = (errors * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
    return (weights * _robust(errors - level, 0.03)).sum() + 3 * _robust(level, 0.04).sum()


def _winner_loss(times_us: Array, c: Constants) -> Array:
    near, far = (jax.nn.log_softmax(-jnp.log(times_us) / c[n])[:, 0] for n in ("near", "far"))
    return -jnp.logaddexp(near + np.log(0.75), far + np.log(0.25)).sum()


@jax.jit
@jax.grad
def _gradient(p: Parameters, samples: dict[str, Sample], scales: dict[str, float]) -> Any:
    times, c, layers = _times_us(p, samples), _constants(p["free"]), samples["layers"]
    losses = {
        **{kind: _shapes_loss(times[kind], samples[kind]) for kind in ("dense", "grouped")},
        "layers": (
            layers.real * _robust(jnp.log(times["layers"] / layers.measured_us), 0.03)
        ).sum(),
        "tiles": _winner_loss(times["tiles"], c),
        "groups": _winner_loss(times["groups"], c),
    }
    network = sum((x**2).sum() for x in jax.tree.leaves([p["weights"], p["outputs"], p["biases"]]))
    prior = ((p["free"] - _START) ** 2).sum() + _DECAY * network
    return prior + sum(scales[kind] * loss for kind, loss in losses.items())


def predicted(p: Parameters, evidence: dict[str, Evidence]) -> dict[str, pd.DataFrame]:
    """Each table with `time_us` for the products, and `whole_us` with the other kernels."""
    model, tables = jax.tree.map(np.asarray, vars(_fitted(p))), {}
    for kind, (cases, table) in evidence.items():
        up, down = (KernelModel(**model).estimate(p, *cases[2:]).time_us for p in cases[:2])
        time_us = up + table.has_down.to_numpy() * down
        others_us = _others_us(cases, table.source.to_numpy(), model["constants"])
        tables[kind] = table.assign(
            time_us=time_us,
            whole_us=time_us + (kind == "layers") * np.asarray(others_us),
            dtype=np.where(cases.tiles.scaled, "fp8", "bf16"),
        )
    return tables


def _contests(table: pd.DataFrame, width: int) -> np.ndarray:
    """The numbers of each contest's rows: its winner, then its fastest. -1 pads them."""
    ordered = table.assign(lost=~table.won).sort_values(["contest", "lost", "time_us"])
    places, lines = ordered.groupby("contest").cumcount(), pd.factorize(ordered.contest)[0]
    rows, kept = np.full((lines.max() + 1, width), -1), places.to_numpy() < width
    rows[lines[kept], places[kept]] = ordered.index[kept]
    return rows


def _sample(evidence: Evidence, rows: np.ndarray) -> Sample:
    taken = np.where(rows < 0, rows[:, :1], rows)
    cases = jax.tree.map(lambda x: x[taken].astype(np.float32), evidence.cases)
    columns = (evidence.table[name].to_numpy()[taken] for name in Sample._fields[2:])
    return Sample(cases, rows >= 0, *columns)


def _descend(
    p: Parameters, evidence: dict[str, Evidence], held_out: int, rates: dict[str, float]
) -> Parameters:
    """Adam, on samples of contests. Only the parameters in `rates` move."""
    contests, scales = {}, {}
    for kind, table in predicted(p, evidence).items():
        count, width, weight = _SAMPLES[kind]
        contests[kind] = _contests(table[table.fold != held_out], width)
        scales[kind] = weight * len(contests[kind]) / count
    random = np.random.default_rng(0)
    values, unflatten = ravel_pytree(p)
    sizes = {name: ravel_pytree(part)[0].size for name, part in p.items()}
    rate = ravel_pytree(
        {name: np.full(size, rates.get(name, 0.0)) for name, size in sizes.items()}
    )[0]
    mean = square = np.zeros(len(values))
    for step in range(1, _STEPS + 1):
        samples = {
            kind: _sample(evidence[kind], random.choice(rows, _SAMPLES[kind][0], replace=False))
            for kind, rows in contests.items()
        }
        gradient = np.asarray(ravel_pytree(_gradient(unflatten(values), samples, scales))[0])
        mean, square = 0.9 * mean + 0.1 * gradient, 0.98 * square + 0.02 * gradient**2
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.98**step)) + 1e-8)
        values -= rate * direction * (1 + np.cos(np.pi * step / _STEPS)) / 2
    return unflatten(values)


def fit(evidence: dict[str, Evidence], held_out: int = -1) -> Parameters:
    """The physics first, so that the network learns only what the physics cannot."""
    random, case = np.random.default_rng(0), evidence["dense"].cases
    features = fused_moe.estimate(
        case.up, *case[2:], dict(zip(_CONSTANTS, np.exp(_GUESS), strict=True))
    )
    p = {
        "free": _START,
        "weights": {name: random.normal(0, 0.2, _HIDDEN) for name in features.features},
        "biases": random.normal(0, 0.3, _HIDDEN),
        "outputs": np.zeros(_HIDDEN),
    }
    p = _descend(p, evidence, held_out, {"free": 0.06})
    return _descend(p, evidence, held_out, dict.fromkeys(p, 0.02))


def _print_scores(tables: dict[str, pd.DataFrame]) -> None:
    layers, tiles = tables["layers"], tables["tiles"]
    for kind in "dense", "grouped", "layers":
        table = tables[kind]
        errors = (table.whole_us / table.measured_us - 1).abs().groupby(table.dtype)
        print(f"{kind}, mean error:", errors.agg(["mean", "size"]).round(3).to_dict("index"))
    for kind in "dense", "grouped":
        for dtype, table in tables[kind].groupby("dtype"):
            shares = pick_shares(table.contest, table.measured_us, table.time_us, picks=1)
            print(f"{kind} {dtype}, first pick: {geometric_mean(shares):.3f} on {len(shares)}")
    for kind in "tiles", "groups":
        ranks = tables[kind].groupby("contest").time_us.rank(method="first")
        won = tables[kind].assign(first=ranks == 1, in_eight=ranks <= 8).query("won")
        print(f"Of {len(won)} winners among {kind}, the share that is:")
        print(won.groupby("dtype")[["first", "in_eight", "default"]].mean().round(3))
    print(f"A winner has {len(tiles) / tiles.won.sum():.0f} rivals")
    grouped = tables["grouped"]
    close = grouped[grouped.time_us < 1.25 * grouped.groupby("contest").time_us.transform("min")]
    for name, table in ("grouped", close), ("whole layers", layers):
        print(f"Pairs of settings on one problem, {name}:\n{_pairs(table)}")


def _pairs(table: pd.DataFrame) -> pd.DataFrame:
    """By predicted gain: the median gain that was measured, and how often it was one."""
    table = table.assign(products_us=table.measured_us - table.whole_us + table.time_us)
    pairs = table.merge(table, on="contest").query("time_us_x > 1.001 * time_us_y")
    gains = pd.DataFrame(
        {
            "predicted": pairs.time_us_x / pairs.time_us_y,
            "measured": pairs.products_us_x / pairs.products_us_y,
        }
    )
    bands = gains.groupby(pd.cut(gains.predicted, [1, 1.01, 1.02, 1.03, 1.05, 1.1, 1.25, 10]))
    faster = bands.measured.agg(lambda measured: (measured > 1).mean())
    return bands.median().assign(faster=faster, pairs=bands.size()).round(3)


def spreads(tables: dict[str, pd.DataFrame]) -> dict[str, dict[str, float]]:
    """Of held-out rows, by precision. Each figure is that of the worse source.

    Only our own rows cover poor settings. A whole layer's error is all charged to its products.
    """
    found = {}
    for precision, dtype in ("16-bit grouped", "bf16"), ("fp8_block grouped", "fp8"):
        figures = []
        for kind in "grouped", "layers":
            rows = tables[kind][tables[kind].dtype == dtype]
            ratios = (rows.measured_us - rows.whole_us + rows.time_us) / rows.time_us
            errors = (rows.whole_us - rows.measured_us).abs() / rows.time_us
            low, high = np.log(ratios.quantile([0.05, 0.95]))
            figures.append({"low": low, "high": high, **errors.agg(["median", "mean"])})
        print(f"{precision}, our rows and whole layers:\n{pd.DataFrame(figures).round(3)}")
        worse = pd.DataFrame(figures).apply(lambda column: column[column.abs().idxmax()])
        found[precision] = worse.round(4).to_dict()
    return found


def save(p: Parameters, held_out: dict[str, pd.DataFrame], wheels: Path) -> None:
    model = jax.tree.map(lambda x: np.asarray(x, float).round(6).tolist(), vars(_fitted(p)))
    model["constants"] = {name: model["constants"][name] for name in fused_moe.CONSTANTS}
    tuned_names = {
        name: sorted(
            {
                path.name
                for path in moe_rows.tuned_files(wheels, f"{name}-{f.release}")
                if moe_rows.NAME.fullmatch(path.name)
            }
        )
        for name, f in FRAMEWORKS.items()
    }
    stored = {
        "version": fused.FORMAT_VERSION,
        "credit": "Fitted by benchmarks/fit_moe.py on our Triton rows, on the tuned files of vLLM "
        "and SGLang, and on NVIDIA's aiconfigurator's timings. All three are Apache-2.0.",
        "gpus": list(moe_rows.GPUS),
        "spreads": spreads(held_out),
        "tuned_names": tuned_names,
        "fitted": model,
    }
    resources.FUSED_MOE.write_text(tomli_w.dumps(stored), encoding="utf-8")


def main(wheels: Path, tables: Path) -> None:
    evidence = moe_rows.gather(wheels, tables)
    folds = [predicted(fit(evidence, fold), evidence) for fold in range(moe_rows.FOLDS)]
    held_out = {
        kind: pd.concat(f[kind][f[kind].fold == number] for number, f in enumerate(folds))
        for kind in evidence
    }
    _print_scores(held_out)
    save(fit(evidence), held_out, wheels)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
