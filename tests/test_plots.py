import matplotlib
import numpy as np
import pandas as pd
import pytest

from perfmodel import plots
from perfmodel.plots.style import detached_axes

matplotlib.use("agg")


@pytest.mark.parametrize("size", [8, 16384], ids=["left of the ridge", "right of it"])
def test_one_point_and_the_ridge_are_both_in_view(size):
    point = pd.DataFrame([{"m": size, "n": size, "k": size, "runtime_us": 20_000}])
    ax = plots.roofline("h100", point, ax=detached_axes())
    ((x, y),) = ax.collections[0].get_offsets()
    assert (x, y) == (pytest.approx(size / 3), pytest.approx(2 * size**3 / 2e10))
    for (low, high), values in (ax.get_xlim(), (x, 989.4 / 3.35)), (ax.get_ylim(), (y, 989.4)):
        assert low < min(values) and max(values) < high
    assert ax.get_xscale() == ax.get_yscale() == "log"


def test_measured_and_predicted_points_are_told_apart(h200, measurements):
    ax = plots.roofline(
        [h200, "a100"], h200.predict(measurements), color="efficiency", ax=detached_axes()
    )
    assert [len(points.get_offsets()) for points in ax.collections] == [2600, 2600]
    labels = " ".join(text.get_text() for text in ax.get_legend().get_texts())
    assert all(
        word in labels for word in ("h200 bf16, measured", "a100 bf16, datasheet", "predicted")
    )


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_the_command_writes_each_format(cli, tmp_path, suffix, start):
    (tmp_path / "shapes.csv").write_text("m,n,k\n8,4096,4096\n")
    assert cli(f"roofline shapes.csv --gpu h100,h200 --energy -o r.{suffix}").code == 0
    assert (tmp_path / f"r.{suffix}").read_bytes().startswith(start)


def test_the_command_refuses_what_it_cannot_draw(cli, measurements):
    measurements.to_parquet("rows.parquet")
    cli("roofline --gpu h100 -o r.gif").refused(".png")
    cli("roofline rows.parquet --energy").refused("energy_j")
    cli("roofline rows.parquet --color power").refused("power")


def test_the_other_figures_show_the_models_numbers(h200, measurements):
    ax = plots.runtime_vs_m(h200, 12 * 128, 4096, tile_m=128, tile_n=128, ax=detached_axes())
    assert [line.get_xdata()[0] for line in ax.lines[2:]] == [11 * 128, 22 * 128]
    ax = plots.tile_map(h200, m=[8], n=[1024], ax=detached_axes())
    best = h200.advise(8, 1024, 4096, backend="cutlass").kernels[0]
    assert best.swap_ab and ax.texts[0].get_text() == f"{best.tile_n}x{best.tile_m}"
    assert len(
        plots.energy_front(h200, 512, 512, 512, ax=detached_axes()).collections[0].get_offsets()
    ) == len(h200.advise(512, 512, 512, top=999))
    widths = [
        bar.get_width()
        for bar in plots.feature_importance(h200, top=99, ax=detached_axes()).patches
    ]
    assert np.sum(widths) == pytest.approx(100)
    ax = plots.predicted_vs_measured(h200.predict(measurements), ax=detached_axes())
    assert "2,560 rows" in ax.get_legend().get_texts()[0].get_text()
    kernel = measurements[measurements["backend"] == "cutlass"].head(1)
    dram, l2 = plots.hierarchical_roofline(h200, kernel, ax=detached_axes()).collections[1:]
    assert dram.get_offsets()[0][0] > l2.get_offsets()[0][0]
