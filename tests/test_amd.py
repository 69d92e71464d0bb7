"""The AMD path, end to end against stand-ins. None of it has run on hardware."""

from types import SimpleNamespace

import pandas as pd
import pytest
from conftest import TESTS, install

from collectors.amd_smi import AmdSensor
from perfmodel.io.rocm_output import tensile_tile

PLAN = """
[[sweep]]
backends = ["{backend}"]
shapes = [{{ count = {count}, m = [16, 8192], max_gflop = 50 }}]
"""


@pytest.fixture
def rocm(tmp_path, monkeypatch):
    install(
        tmp_path,
        monkeypatch,
        "rocm_bench.py",
        "rocblas-bench",
        "hipblaslt-bench",
        "rocblas-gemm-tune",
    )
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "stand_ins" / "modules"))
    for name in ("HIP", "ROCR", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)


def test_hipblaslt_from_sweep_to_override_file(cli, rocm, tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN.format(backend="hipblaslt", count=40))
    assert cli("collect plan.toml -o rows.parquet").code == 0
    assert "80 jobs were done before" in cli("collect plan.toml -o rows.parquet").err
    rows = pd.read_parquet("rows.parquet")
    assert len(rows) == 40 * 5 and set(rows["status"]) == {"ok"} and set(rows["gpu"]) == {"mi300x"}
    # Tensile's 256x128 is column-major.
    assert rows.loc[rows["solution"] == "-12", ["tile_m", "tile_n"]].iloc[0].tolist() == [128, 256]
    assert rows.loc[rows["solution"].isna(), "tile_m"].isna().all()

    assert cli("train rows.parquet -o amd.model").code == 0
    assert cli("advise 4864 8192 512 --model amd.model --format json").rows[0]["solution"] == "-12"
    assert cli("advise 4864 8192 512 --model amd.model --emit override").out.splitlines() == [
        "Git Version: abc123",
        "transA,transB,batch_count,m,n,k,a_type,b_type,c_type,d_type,compute_type,solution_index",
        "T,N,1,8192,4864,512,bf16_r,bf16_r,bf16_r,bf16_r,f32_r,-12",
    ]
    assert cli("predict 64 64 64 --model amd.model --solution 47 --format json").rows[0]["bound"]
    cli("predict 64 64 64 --model amd.model --backend hipblaslt --solution 5").refused("solution 5")

    rows.loc[:50, "library_version"] = "def456"
    rows.to_parquet("mixed.parquet")
    cli("train mixed.parquet -o mixed.model").refused("abc123", "def456")


def test_rocblas_times_its_winners_and_emits_them(cli, rocm, tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN.format(backend="rocblas", count=24))
    cli("collect plan.toml -o rows.parquet")
    rows = pd.read_parquet("rows.parquet")
    assert set(rows["status"]) == {"ok"}
    # Were --algo 1 missing, every solution would take the default's time.
    assert (rows.groupby(["m", "n", "k"])["runtime_us"].nunique() > 1).all()
    assert cli("train rows.parquet -o amd.model").code == 0
    cli("advise 4096 8192 512 --model amd.model --solution 1").refused("--solution")
    (tmp_path / "one.csv").write_text("backend,solution\nrocblas,-12\n")
    text = cli("advise 4096 8192 512 --model amd.model --emit override --candidates one.csv").out
    assert text.splitlines()[1] == "T,N,8192,4096,1,512,1,0,512,512,8192,bf16_r,bf16_r,f32_r,-12"


def test_a_dead_solution_costs_one_row(cli, rocm, tmp_path):
    (tmp_path / "j.csv").write_text(
        "m,n,k,batch,backend,solution\n8,16,32,1,rocblas,5\n8,16,32,4,rocblas,31\n8,8,8,1,rocblas,1;rm\n"
    )
    cli("collect j.csv")
    assert pd.read_parquet("measurements.parquet")["status"].tolist() == ["failed", "ok", "illegal"]


def test_power_is_read_inside_the_timed_loop_only(cli, rocm, tmp_path):
    (tmp_path / "j.csv").write_text("m,n,k,backend\n512,512,512,hipblaslt\n")
    cli("collect j.csv --mode energy")
    row = pd.read_parquet("measurements.parquet").iloc[0]
    assert row["power_w"] == pytest.approx(500, rel=0.05)
    assert row["energy_j"] == pytest.approx(row["power_w"] * row["sustained_us"] * 1e-6)
    assert row["power_limit_w"] == 750


def test_one_die_of_two_is_not_charged_for_the_idle_one(monkeypatch, rocm):
    from collectors import amd, rocm_tools

    monkeypatch.syspath_prepend(TESTS / "stand_ins" / "modules")
    collector = amd.AmdCollector(0, "mi250x")
    run = rocm_tools.Run(amd.Problem(512, 512, 512), "", 0, 512, 5)
    row = collector._sustained("rocblas", run, collector._rows("rocblas", run)[0]["runtime_us"])
    assert row["power_w"] == pytest.approx(500 - 100 / 2, rel=0.05)


def sensor(**answers):
    functions = {f"amdsmi_get_{name}": lambda *_, a=answer: a for name, answer in answers.items()}
    smi = SimpleNamespace(
        AmdSmiException=KeyError,
        amdsmi_init=lambda: None,
        amdsmi_get_processor_handles=lambda: [0],
        **functions,
    )
    return AmdSensor(smi, 0)


@pytest.mark.parametrize("key", ["power", "energy_accumulator"])
def test_the_energy_counter_under_either_name(rocm, key):
    assert sensor(
        energy_count={key: 2_000_000, "counter_resolution": 15.3}
    ).energy_j() == pytest.approx(30.6)


@pytest.mark.parametrize("absent", ["N/A", 65535])
def test_unsupported_readings_are_not_numbers(rocm, absent):
    board = sensor(
        power_info={"current_socket_power": absent, "average_socket_power": 250, "power_limit": 300}
    )
    assert (board.power_w(), board.power_limit_w, board.energy_j()) == (250, 300, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Cijk_Alik_Bljk_SB_MT128x160x16_MI32x32x2x1_GSU1_GSUASB_MKFGSU256", (160, 128, 16)),
        ("cijk_ailk_bljk_mt64x32x8_gsu4_gsuamb_miwt8_8", (32, 64, 8, 4)),
        ("Cijk_GSU0_SK3_WGMXCC2", ()),
    ],
)
def test_tensile_names(name, expected):
    columns = dict(zip(("tile_m", "tile_n", "tile_k", "split_k"), expected, strict=False))
    assert tensile_tile(name) == columns
