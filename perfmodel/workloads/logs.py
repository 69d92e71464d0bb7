"""The call logs of cuBLASLt, rocBLAS, hipBLASLt and TunableOp. Their commands are never run."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from perfmodel.core.blas import from_blas, rocm_dtype
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.problem import parse_size
from perfmodel.io import files, tunableop
from perfmodel.workloads.calls import Call

_CUBLASLT = re.compile(r"\[Trace\]\[cublasLt\w*Matmul\]")
_BENCH = re.compile(r"(rocblas|hipblaslt)-bench\s+-")
_YAML = re.compile(r"""^\s*-\s*\{.*function['"]?:""", re.MULTILINE)
_CUDA_TYPES = {"R_16BF": "bf16", "R_16F": "fp16", "R_32F": "fp32", "R_64F": "fp64", "R_8I": "int8"}
_CUDA_TYPES |= {"R_8F_E4M3": "fp8", "R_8F_E5M2": "fp8"}
_ROCM_KEYS = {"transposea": "transa", "transposeb": "transb", "r": "precision", "f": "function"}
_ROCM_KEYS |= {"rocblas_function": "function", "sizem": "m", "sizen": "n", "sizek": "k"}


def line_reader(head: str) -> Callable[[str], Call | None] | None:
    """The reader for the log that starts so, if it is one."""
    for pattern, reader in (_CUBLASLT, _cublaslt), (_BENCH, _bench_command), (_YAML, _yaml_entry):
        if pattern.search(head):
            return reader
    return _tunableop if tunableop.recognises(head) else None


def read_log(path: Path, reader: Callable[[str], Call | None]) -> Iterator[Call]:
    for number, line in files.lines(path):
        try:
            call = reader(line)
            for name, size in zip(("m", "n", "k", "batch"), call or (), strict=False):
                parse_size(name, size or 1)
        except KeyError as error:
            raise PerfmodelError(f"{path}, row {number}: the call has no {error}") from None
        except ValueError as error:
            raise PerfmodelError(f"{path}, row {number}: {error}") from None
        if call:
            yield call


def _cublaslt(line: str) -> Call | None:
    if not _CUBLASLT.search(line):
        return None
    groups = {
        name: dict(re.findall(r"(\w+)=(\S+)", text))
        for name, text in re.findall(r"(\w+)=\[([^][]*)\]", line)
    }
    a, b, d, compute = (groups[name] for name in ("Adesc", "Bdesc", "Ddesc", "computeDesc"))
    flipped = [compute.get(name, "OP_N") != "OP_N" for name in ("transa", "transb")]
    m, n, k = int(d["rows"]), int(d["cols"]), int(a["rows" if flipped[0] else "cols"])
    *row_major, output_row_major = ("ROW" in matrix.get("order", "") for matrix in (a, b, d))
    across = [flip != order for flip, order in zip(flipped, row_major, strict=True)]
    sizes: dict[str, Any]
    if output_row_major:
        sizes = {"m": m, "n": n, "k": k, "layout": "".join("t" if x else "n" for x in across)}
    else:
        sizes = from_blas("T" if across[0] else "N", "T" if across[1] else "N", m, n, k)
    dtype = _CUDA_TYPES.get(a["type"], a["type"])
    if dtype == "fp32" and "TF32" in compute.get("computeType", ""):
        dtype = "tf32"
    return Call(**sizes, batch=int(d.get("batchCount", 1)), dtype=dtype)


def _bench_command(line: str) -> Call | None:
    tool = _BENCH.search(line)
    if not tool:
        return None
    flags = re.findall(r"(?<!\S)--?([a-zA-Z]\w*)[ \t=]+(?!--?[a-zA-Z])(\S+)", line)
    default = "f32_r" if tool[1] == "rocblas" else "f16_r"
    return _rocm_call([("precision", default), *flags])


def _yaml_entry(line: str) -> Call | None:
    if not _YAML.match(line):
        return None
    return _rocm_call(re.findall(r"""(\w+)['"]?:\s*['"]?([\w.+-]+)""", line))


def _rocm_call(pairs: list[tuple[str, str]]) -> Call | None:
    values = {_ROCM_KEYS.get(key.lower(), key.lower()): value for key, value in pairs}
    function = re.search(r"(?:^|_)([sdhcz]?)(?:gemm(?!t)|matmul)", values.get("function", "gemm"))
    if not function:
        return None
    stated = values.get("a_type") or function[1] or values["precision"]
    sizes = (int(values[name]) for name in "mnk")
    return Call(
        **from_blas(values.get("transa", "N"), values.get("transb", "N"), *sizes),
        batch=int(values.get("batch_count", 1)),
        dtype=rocm_dtype(stated, values.get("compute_type", "")) or f"type {stated}",
        calls=parse_size("call_count", int(values.get("call_count", 1))),
    )


def _tunableop(line: str) -> Call | None:
    if not (cells := tunableop.cells(line)):
        return None
    return Call(**tunableop.problem_columns(cells[0], "".join(cells[1:2])))
