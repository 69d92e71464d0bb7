"""Our own Triton matmul, for any layout and batch."""

import triton
import triton.language as tl

from collectors.launcher import Launcher
from collectors.operands import Operands
from collectors.protocol import Failed
from perfmodel.core.kernel import DEFAULT_GROUP_M
from perfmodel.sweep.job import Job


# Triton compiles again for each integer that is 1 or a multiple of 16. These gain nothing by it.
@triton.jit(do_not_specialize=["m", "group"])
def _matmul(  # type: ignore[no-untyped-def]
    a, b, d, m, n, k, a_row, a_column, b_row, b_column, group,  # noqa: ANN001
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, m_multiple: tl.constexpr,
) -> None:  # fmt: skip
    m = m // m_multiple * m_multiple  # Lets a column-major A load in vectors.
    # Neighbouring blocks work down a group of rows of tiles, and so share loads in L2.
    per_group = group * tl.cdiv(n, tile_n)
    first, place = tl.program_id(0) // per_group * group, tl.program_id(0) % per_group
    height = tl.minimum(tl.cdiv(m, tile_m) - first, group)
    rows = (first + place % height) * tile_m + tl.arange(0, tile_m)
    columns = place // height * tile_n + tl.arange(0, tile_n)
    depths, matrix = tl.arange(0, tile_k), tl.program_id(1)
    row_inside, column_inside = rows[:, None] < m, columns[None, :] < n

    a += matrix * m * k + rows[:, None] * a_row + depths[None, :] * a_column
    b += matrix * k * n + depths[:, None] * b_row + columns[None, :] * b_column
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for done in range(0, k, tile_k):
        left = tl.load(a, row_inside & (depths[None, :] < k - done), 0.0)
        right = tl.load(b, (depths[:, None] < k - done) & column_inside, 0.0)
        total = tl.dot(left, right, total)
        a += tile_k * a_column
        b += tile_k * b_row
    d += matrix * m * n + rows[:, None] * n + columns[None, :]
    tl.store(d, total.to(d.dtype.element_ty), row_inside & column_inside)


def launcher(job: Job, library: str) -> Launcher:
    p, kernel = job.problem, job.kernel
    if p.batch * max(p.m * p.k, p.k * p.n, p.m * p.n) >= 2**31 or p.batch >= 2**16:
        raise Failed("illegal", "the kernel takes under 2^31 elements, in under 2^16 matrices")
    grid = triton.cdiv(p.m, kernel.tile_m) * triton.cdiv(p.n, kernel.tile_n), p.batch
    tile = kernel.tile_m, kernel.tile_n, kernel.tile_k
    group = kernel.group_m or DEFAULT_GROUP_M
    m_multiple = 16 if p.layout[0] == "n" and p.m % 16 == 0 else 1

    def launch(x: Operands) -> None:
        strides = (*x.a.stride()[1:], *x.b.stride()[1:])
        arguments = (x.a, x.b, x.d, p.m, p.n, p.k, *strides, group, *tile, m_multiple)
        try:
            _matmul[grid](*arguments, num_warps=kernel.warps, num_stages=kernel.stages)
        except triton.OutOfResources as error:
            raise Failed("illegal", str(error)) from error

    return Launcher(launch, {"triton_version": triton.__version__})
