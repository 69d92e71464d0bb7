"""Rebuilds the shipped models: ours from datasets/, and with --public those from upstream files.

--public takes a folder of the files that docs/gpus.md lists.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import perfmodel
from perfmodel import resources
from perfmodel.backends.frameworks import FRAMEWORKS

OURS = {"h100": "h200", "h200": "h100"}  # Each with its sibling.
PUBLIC = {
    "a100": ["aiconfigurator/a100_sxm_sglang_0.5.10.parquet"],
    "b200": ["aiconfigurator/b200_sxm_vllm_0.22.0.parquet"],
    "b300": ["aiconfigurator/b300_sxm_vllm_0.24.0.parquet"],
    "gb200": ["aiconfigurator/gb200_vllm_0.24.0.parquet"],
    "l40s": ["aiconfigurator/l40s_vllm_0.24.0.parquet"],
    "rtxpro6000": ["aiconfigurator/rtx_pro_6000_server_vllm_0.24.0.parquet"],
    "mi100": ["neusight/mi100_test_*.csv*"],
    "mi210": ["neusight/mi210_test_*.csv*"],
    "v100": ["neusight/v100_train_*.csv*", "neusight/nvidia_test_*.csv*"],
    "t4": ["neusight/t4_train_*.csv*", "neusight/nvidia_test_*.csv*"],
    "l4": ["neusight/nvidia_test_*.csv*"],
}
# Each card's name in aiconfigurator, and for each dtype a framework that times it in a CUDA graph.
FP8_CARDS = {
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "l40s": "l40s",
    "rtxpro6000": "rtx_pro_6000_server",
}
FP8_FILES = {"fp8": "vllm_0.24.0", "fp8_row": "sglang_0.5.14", "fp8_block": "trtllm_1.3.0rc20"}
CHIPS = ("gfx942", "gfx950")
AITER_CREDIT = "aiter (AMD, MIT licence), github.com/ROCm/aiter"


def imported(gpu: str, folder: Path, patterns: list[str]) -> pd.DataFrame:
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    if not files:
        raise SystemExit(f"{folder} lacks {patterns[0]}")
    return perfmodel.import_files(files, gpu).table


def library_rows(gpu: str, folder: Path, patterns: list[str]) -> pd.DataFrame:
    table = imported(gpu, folder, patterns)
    return table[~table["backend"].isin(FRAMEWORKS)]


def fp8_rows(gpu: str, folder: Path) -> Iterator[pd.DataFrame]:
    for dtype, release in FP8_FILES.items():
        if (gpu, dtype) == ("b300", "fp8_row"):
            release = "sglang_0.5.10"  # The later file's rows are a GB300's.
        table = imported(gpu, folder, [f"aiconfigurator/{FP8_CARDS[gpu]}_{release}.parquet"])
        yield table[table["dtype"] == dtype]


def aiter_rows(chip: str, folder: Path, pattern: str = "a8w8_blockscale_*") -> pd.DataFrame:
    table = imported(chip, folder, [f"aiter/{pattern}"])
    return table[table["status"] == "ok"].assign(credit=AITER_CREDIT)


def public_rows(gpu: str, folder: Path) -> list[pd.DataFrame]:
    if gpu in CHIPS:
        return [aiter_rows(gpu, folder)]
    quantised = fp8_rows(gpu, folder) if gpu in FP8_CARDS else ()
    return [library_rows(gpu, folder, PUBLIC[gpu]), *quantised]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", nargs="*", help="default: all that there is data for")
    parser.add_argument("--public", type=Path)
    arguments = parser.parse_args()
    for gpu in arguments.gpus or [*OURS, *([*PUBLIC, *CHIPS] if arguments.public else ())]:
        if gpu in OURS:
            own, sibling = resources.DATASETS / gpu, resources.DATASETS / OURS[gpu]
            model = perfmodel.train(own, sibling=sibling)
        else:
            model = perfmodel.train(public_rows(gpu, arguments.public))
        model.save(resources.MODELS / f"{gpu}.model")
        print(model, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
