"""Writes the plans in datasets/plans that are chosen from measured runtimes, with a fixed seed."""

import pandas as pd

from perfmodel import resources
from perfmodel.core.kernel import KERNEL_COLUMNS
from perfmodel.io.tables import read_table, write_table

SHAPE = ["m", "n", "k"]
# Shapes to draw by GFLOP. Above about 8 most kernels reach the power limit and take longer to read.
POOL_SHAPES = {(0, 0.3): 72, (0.3, 2): 62, (2, 8): 44, (8, 400): 22}
STUDY_SHAPES = {(0.02, 0.3): 4, (0.3, 2): 5, (2, 8): 3, (8, 400): 3}
STUDY_RANKS = [1, 2, 3, 4, 5, 6, 8, 11, 16, 24, 40]
COUNTER_ROWS = 410
# By file and dtype, the shapes on which the energy of one of the fastest kernels is measured.
TUNED_SHAPES = {
    ("cublaslt", "bf16"): 48,
    ("triton_program", "bf16"): 16,
    ("triton_grouped", "bf16"): 16,
    ("triton_grouped", "fp8_block"): 16,
    ("triton_quantised", "fp8_block"): 16,
    ("triton_quantised", "w4a16"): 16,
}
MOST_TUNED_US = 400


def draw_shapes(
    rows: pd.DataFrame, counts: dict[tuple[float, float], int], seed: int
) -> pd.DataFrame:
    shapes = rows[SHAPE].drop_duplicates().sort_values(SHAPE)
    gflop = 2e-9 * shapes.prod(axis=1)
    drawn = [shapes[gflop.between(*b)].sample(n, random_state=seed) for b, n in counts.items()]
    return pd.concat(drawn).sample(frac=1, random_state=seed).merge(rows)


def pool_rows() -> pd.DataFrame:
    """One tuned kernel or cuBLAS for each shape. The fastest few are the likeliest."""
    rows = read_table(resources.DATASETS / "h200" / "pool.parquet")
    rank = rows.groupby(SHAPE)["runtime_us"].rank(method="first")
    rows["weight"] = (1 / rank).mask(rows["backend"] == "cublas", 0.8)
    drawn = draw_shapes(rows, POOL_SHAPES, seed=1)
    return drawn.groupby(SHAPE, sort=False).sample(1, weights="weight", random_state=1)


def tuned_rows(name: str, dtype: str, count: int) -> pd.DataFrame:
    """One of the three fastest kernels on each shape, as advice would offer."""
    rows = read_table(resources.DATASETS / "h200" / f"{name}.parquet")
    rows = rows[rows["bias"] == 0] if "bias" in rows else rows
    rows = rows.query("dtype == @dtype and layout == 'tn' and batch == 1 and status == 'ok'")
    rows = rows.query("backend != 'cublas' and runtime_us < @MOST_TUNED_US")
    fastest = rows[rows.groupby(SHAPE)["runtime_us"].rank(method="first") <= 3]
    return fastest.groupby(SHAPE).sample(1, random_state=4).sample(count, random_state=4)


def main() -> None:
    rows = read_table(resources.DATASETS / "h200" / "runtime.parquet")
    rows["rank"] = rows.groupby([*SHAPE, "backend"])["runtime_us"].rank(method="first")
    cutlass = rows[rows["backend"] == "cutlass"]
    study = rows[rows["rank"].isin(STUDY_RANKS)]
    plans = {
        "energy_pool": pool_rows(),
        "energy_picks": draw_shapes(study, STUDY_SHAPES, seed=2),
        "counters": cutlass.groupby(SHAPE)
        .sample(1, random_state=3)
        .sample(COUNTER_ROWS, random_state=3),
    }
    tuned = pd.concat(tuned_rows(*key, count) for key, count in TUNED_SHAPES.items())
    plans["energy_tuned"] = tuned.sample(frac=1, random_state=4)
    for name, plan in plans.items():
        operation = ["dtype", "experts", "top_k"] if name == "energy_tuned" else []
        columns = plan.reindex(columns=[*SHAPE, *operation, *KERNEL_COLUMNS])
        columns = columns.dropna(axis=1, how="all")
        write_table(columns, resources.PLANS / f"{name}.csv")


if __name__ == "__main__":
    main()
