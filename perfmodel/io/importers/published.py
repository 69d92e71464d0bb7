"""The tables that NeuSight and aiconfigurator publish. Both time the library's default, in ms."""

import pandas as pd

from perfmodel.core import schema
from perfmodel.io.importers.base import Source

NEUSIGHT_COLUMNS = {"opname", "latency", "device", "b", "m", "n", "k"}
AICONFIGURATOR_COLUMNS = {"gemm_dtype", "latency", "device", "m", "n", "k"}
NEUSIGHT_CREDIT = "NeuSight (SITAR lab, MIT licence), github.com/sitar-lab/NeuSight"
AICONFIGURATOR_CREDIT = "aiconfigurator (NVIDIA, Apache-2.0), github.com/ai-dynamo/aiconfigurator"
# aiconfigurator's power is NVML's one-second average, which reads too low on short kernels.
_MIN_POWER_RUNTIME_MS = 0.05


def read_neusight(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    frame = frame.rename(columns=schema.plain_name)
    frame = _keep(frame, "opname", ["linear", "bmm"], "is not a GEMM", source)
    linear = frame["opname"].str.lower() == "linear"
    batch, m = schema.numbers(frame, "b"), schema.numbers(frame, "m")
    return frame[[]].assign(
        gpu=frame["device"],
        # A linear layer's batch is more rows of one product.
        m=m.mask(linear, m * batch),
        # NeuSight's N is the reduction, and its K the output's width.
        n=frame["k"],
        k=frame["n"],
        batch=batch.mask(linear, 1),
        dtype="fp32",
        layout=linear.map({True: "tn", False: "tt"}),
        runtime_ms=frame["latency"],
        kernel_name=frame.get("kernel_name"),
        credit=NEUSIGHT_CREDIT,
    )


def read_aiconfigurator(frame: pd.DataFrame, source: Source) -> pd.DataFrame:
    frame = frame.rename(columns=schema.plain_name)
    # Its quantised rows time a serving framework's own kernels, not the vendor's default.
    reason = "is not the vendor library's kernel"
    frame = _keep(frame, "gemm_dtype", ["bfloat16", "float16"], reason, source)
    out = frame[["m", "n", "k"]].assign(
        gpu=frame["device"],
        dtype=frame["gemm_dtype"],
        layout="tn",
        runtime_ms=frame["latency"],
        credit=AICONFIGURATOR_CREDIT,
    )
    if "power" in frame:
        power = schema.numbers(frame, "power")
        trusted = (schema.numbers(frame, "latency") > _MIN_POWER_RUNTIME_MS) & (power > 0)
        out["power_w"] = power.where(trusted)
    return out


def _keep(
    frame: pd.DataFrame, column: str, values: list[str], reason: str, source: Source
) -> pd.DataFrame:
    names = frame[column].astype(str).str.lower()
    source.skipped.update(f"{name} {reason}" for name in names[~names.isin(values)])
    return frame[names.isin(values)]
