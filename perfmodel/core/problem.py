"""A matrix multiplication, D[m,n] = A[m,k] x B[k,n] with D row-major."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from perfmodel.core.errors import PerfmodelError, unknown

# Bytes of one input element and of one output element. fp8 writes bf16, and int8 writes int32.
DTYPE_BYTES = {
    "bf16": (2, 2),
    "fp16": (2, 2),
    "fp8": (1, 2),
    "tf32": (4, 4),
    "fp32": (4, 4),
    "fp64": (8, 8),
    "int8": (1, 4),
}
LAYOUTS = ("tn", "tt", "nt", "nn")
MAX_SIZE = 2**31 - 1  # BLAS and CUTLASS take sizes as 32-bit integers.

_DTYPE_SPELLINGS = {
    spelling: dtype
    for dtype, spellings in {
        "bf16": "bf16 bfloat16",
        "fp16": "fp16 float16 f16 half",
        "fp8": "fp8 float8 f8 e4m3 fp8_e4m3 float8_e4m3fn",
        "tf32": "tf32 tfloat32",
        "fp32": "fp32 float32 f32 float single",
        "fp64": "fp64 float64 f64 double",
        "int8": "int8 i8 s8",
    }.items()
    for spelling in spellings.split()
}


def parse_dtype(value: object) -> str:
    """Our name for a dtype, from spellings such as `BF16` or `torch.bfloat16`."""
    dtype = _DTYPE_SPELLINGS.get(str(value).strip().lower().removeprefix("torch."))
    if dtype is None:
        raise unknown("dtype", value, DTYPE_BYTES)
    return dtype


def parse_layout(value: object) -> str:
    layout = str(value).strip().lower()
    if layout not in LAYOUTS:
        raise unknown("layout", value, LAYOUTS)
    return layout


def parse_size(name: str, value: Any) -> int:
    """A whole number from 1 to `MAX_SIZE`. 4096.0 is one."""
    is_number = isinstance(value, (int, Real)) and not isinstance(value, bool)
    if not (is_number and 1 <= value <= MAX_SIZE and value == int(value)):
        shown = value if is_number else repr(value)
        raise PerfmodelError(f"{name} must be a whole number from 1 to {MAX_SIZE:,}, not {shown}")
    return int(value)


def flop(m: Any, n: Any, k: Any, batch: Any) -> Any:
    """Floating-point operations, for numbers or arrays."""
    return 2.0 * m * n * k * batch


def operand_bytes(m: Any, n: Any, k: Any, batch: Any, dtype: str) -> Any:
    """Bytes of A, B and D together, which is also the least traffic. For numbers or arrays."""
    in_bytes, out_bytes = DTYPE_BYTES[dtype]
    return (float(in_bytes) * (m + n) * k + float(out_bytes) * m * n) * batch


def contiguous_sizes(layout: str) -> tuple[str, str, str]:
    """The size that runs along memory in A, in B and in D. These decide the alignment."""
    return "k" if layout[0] == "t" else "m", "n" if layout[1] == "t" else "k", "n"


@dataclass(frozen=True, slots=True)
class Problem:
    """`layout` is A's then B's storage: `t` for row-major, `n` for column-major."""

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: str = "bf16"
    layout: str = "tn"

    @classmethod
    def parse(
        cls, m: Any, n: Any, k: Any, batch: Any = 1, dtype: Any = "bf16", layout: Any = "tn"
    ) -> "Problem":
        """A problem from a user's values, checked."""
        return cls(
            parse_size("m", m),
            parse_size("n", n),
            parse_size("k", k),
            parse_size("batch", batch),
            parse_dtype(dtype),
            parse_layout(layout),
        )

    @property
    def flop(self) -> float:
        return flop(self.m, self.n, self.k, self.batch)

    @property
    def operand_bytes(self) -> float:
        return operand_bytes(self.m, self.n, self.k, self.batch, self.dtype)

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch > 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype} {self.layout}"
