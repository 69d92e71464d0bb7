"""PyTorch TunableOp's signatures, which its results and its untuned files share."""

import re
from typing import Any

from perfmodel.core.blas import from_blas
from perfmodel.core.errors import PerfmodelError

_OPERATOR = re.compile(r"\w*Gemm\w*TunableOp_(.+)_[NT]{2}", re.IGNORECASE)
_SIZES = re.compile(r"([nt])([nt])_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_.*)?", re.IGNORECASE)
_DTYPES = {"bfloat16": "bf16", "half": "fp16", "float": "fp32", "tf32": "tf32", "double": "fp64"}


def recognises(head: str) -> bool:
    return re.search(r'^\s*"?\w*Gemm\w*TunableOp_', head, re.MULTILINE | re.IGNORECASE) is not None


def cells(line: str) -> list[str]:
    """A line's cells if it is about a GEMM, and otherwise none."""
    parts = [
        part.strip(' "') for part in re.split(r"[;\t]" if re.search(r"[;\t]", line) else ",", line)
    ]
    return parts if "tunableop_" in parts[0].lower() else []


def problem_columns(operator: str, signature: str) -> dict[str, Any]:
    """The signature's sizes are BLAS's. A type that perfmodel does not cover keeps its own name."""
    kind, sizes = _OPERATOR.fullmatch(operator), _SIZES.fullmatch(signature)
    if not (kind and sizes):
        raise PerfmodelError(f"cannot read the signature {operator:.80},{signature:.80}")
    type_name = kind[1].lower()
    dtype = "fp8" if type_name.startswith("float8") else _DTYPES.get(type_name, kind[1])
    call = from_blas(sizes[1], sizes[2], int(sizes[3]), int(sizes[4]), int(sizes[5]))
    return {**call, "batch": int(sizes[6] or 1), "dtype": dtype}
