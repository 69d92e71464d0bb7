"""A CUTLASS kernel as C++: the types that the collector builds, and a function that runs them."""

from dataclasses import replace

from perfmodel import resources
from perfmodel.backends.cutlass import HOPPER_SCHEDULES, warp_grid
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.kernel import Kernel
from perfmodel.core.problem import Problem

_ELEMENTS = {
    "bf16": "cutlass::bfloat16_t",
    "fp16": "cutlass::half_t",
    "fp8": "cutlass::float_e4m3_t",
    "fp32": "float",
}
_RASTERS = {"": "Heuristic", "m": "AlongM", "n": "AlongN"}
_HOPPER_START = """\
// Compile with -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr
// -gencode=arch=compute_90a,code=sm_90a. The macros must come before any CUTLASS header.
{pdl}
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
"""
_NO_PDL = "// No kernel here has pdl: stream-K does not compile with CUTLASS_ENABLE_GDC_FOR_SM90."
_MULTISTAGE_START = """\
#include "cutlass/cutlass.h"
#include "cutlass/gemm/device/gemm_universal.h"
"""
_NAMESPACE = """
// {p}: {k}
namespace gemm_{p.m}x{p.n}x{p.k}_b{p.batch}_{p.dtype}_{p.layout} {{
using Element = {element};
using Output = {output};
{body}}}
"""
_HOPPER = """\
using Stored = {stored};
using TileShape = cute::Shape<cute::Int<{k.tile_m}>, cute::Int<{k.tile_n}>, cute::Int<{k.tile_k}>>;
using ClusterShape = cute::Shape<cute::Int<{k.cluster_m}>, cute::Int<{k.cluster_n}>, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, cutlass::layout::{d}Major, 16 / sizeof(Stored),
    Stored, cutlass::layout::{d}Major, 16 / sizeof(Stored),
    cutlass::epilogue::TmaWarpSpecialized{epilogue}>::CollectiveOp;

using Mainloop = {wrap}cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    Element, cutlass::layout::{a}Major, 16 / sizeof(Element),
    Element, cutlass::layout::{b}Major, 16 / sizeof(Element),
    float, TileShape, ClusterShape, cutlass::gemm::collective::StageCount<{k.stages}>,
    cutlass::gemm::KernelTmaWarpSpecialized{mainloop}>::CollectiveOp{unwrap};

using Kernel = cutlass::gemm::kernel::GemmUniversal<
    cute::Shape<int, int, int, int>, Mainloop, Epilogue, cutlass::gemm::{scheduler}Scheduler>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

inline Gemm::Arguments arguments(const Element* a, const Element* b, Stored* d, int sm_count) {{
  const int m = {m}, n = {n}, k = {p.k}, batch = {p.batch};{remark}
  const int64_t rows = m, columns = n, depth = k;
  const Kernel::StrideA stride_a{{{stride_a}, rows * depth}};
  const Kernel::StrideB stride_b{{{stride_b}, columns * depth}};
  const Kernel::StrideD stride_d{{{stride_d}, rows * columns}};
  Gemm::Arguments out{{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {{{shape}}},
      {{{operands}}},
      {{{{1.0f, 0.0f}}, nullptr, stride_d, d, stride_d}}}};
  out.hw_info.sm_count = sm_count;
  out.scheduler.raster_order = cutlass::gemm::kernel::detail::RasterOrderOptions::{raster};
  out.scheduler.max_swizzle_size = {swizzle};
  return out;
}}

inline size_t workspace_bytes(int sm_count) {{
  return {workspace};
}}

// Queues D = A x B. False if that failed.
inline bool run(const Element* a, const Element* b, Output* d, void* workspace, int sm_count,
                cudaStream_t stream) {{
  const bool pdl = {pdl};
  Gemm gemm;
  auto status = gemm.initialize(arguments(a, b, {target}, sm_count), workspace, stream);
  if (status == cutlass::Status::kSuccess) status = gemm.run(stream, nullptr, pdl);
  return status == cutlass::Status::kSuccess{add};
}}
"""
_MULTISTAGE = """\
using cutlass::gemm::GemmShape;
using Gemm = cutlass::gemm::device::GemmUniversal<
    Element, cutlass::layout::{a}Major, Element, cutlass::layout::{b}Major,
    Output, cutlass::layout::RowMajor, float, cutlass::arch::OpClass{unit}, cutlass::arch::Sm80,
    GemmShape<{k.tile_m}, {k.tile_n}, {k.tile_k}>, GemmShape<{warp_m}, {warp_n}, {k.tile_k}>,
    GemmShape<{instruction}>,
    cutlass::epilogue::thread::LinearCombination<Output, {alignment}, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>,
    {k.stages}, {alignment}, {alignment}>;
"""


def source(picks: list[tuple[Problem, Kernel]]) -> str:
    """One file, with a namespace for each problem."""
    hopper = [k for _, k in picks if k.schedule in HOPPER_SCHEDULES]
    start = _HOPPER_START.format(pdl="#define CUTLASS_ENABLE_GDC_FOR_SM90")
    if any(k.schedule == "stream_k" for k in hopper):
        start = _HOPPER_START.format(pdl=_NO_PDL)
        picks = [(p, replace(k, pdl=0)) for p, k in picks]
    pieces = [start] * bool(hopper) + [_MULTISTAGE_START] * (len(hopper) < len(picks))
    if any(k.split_k for k in hopper):
        helper = (resources.KERNEL_SOURCES / "split_k.cuh").read_text(encoding="utf-8")
        helper = helper.replace("#pragma once", "#ifndef SPLIT_K_CUH\n#define SPLIT_K_CUH")
        pieces.append(f"\n{helper}#endif\n")
    return "".join([*pieces, *(_namespace(p, k) for p, k in picks)])


def _namespace(p: Problem, k: Kernel) -> str:
    hopper = k.schedule in HOPPER_SCHEDULES and p.dtype in ("bf16", "fp16", "fp8")
    multistage = k.schedule == "multistage" and p.dtype in ("bf16", "fp16", "fp32")
    if k.solution or not (hopper or (multistage and k.warps and k.stages and not k.split_k)):
        raise PerfmodelError(f"{k} is not a kernel that we build. Use --emit profiler")
    element, output = _ELEMENTS[p.dtype], _ELEMENTS["bf16" if p.dtype == "fp8" else p.dtype]
    body = _hopper(p, k) if hopper else _multistage(p, k)
    return _NAMESPACE.format(p=p, k=k, element=element, output=output, body=body)


def own_operands(p: Problem, k: Kernel) -> tuple[int, int, str, str]:
    """m, n and the storage of A and B, `Row` or `Column`, as the kernel itself sees them."""
    if k.swap_ab:
        b, a = ("Column" if storage == "t" else "Row" for storage in p.layout)
        return p.n, p.m, a, b
    a, b = ("Row" if storage == "t" else "Column" for storage in p.layout)
    return p.m, p.n, a, b


def _hopper(p: Problem, k: Kernel) -> str:
    m, n, a, b = own_operands(p, k)
    pingpong, one = k.schedule == "pingpong", "cute::_1{}"
    operands = "b, stride_a, a, stride_b" if k.swap_ab else "a, stride_a, b, stride_b"
    words = {
        **{"stored": "Output", "wrap": "", "unwrap": "", "target": "d", "add": ""},
        **{"shape": "m, n, k, batch", "operands": operands},
        "workspace": "Gemm::get_workspace_size(arguments(nullptr, nullptr, nullptr, sm_count))",
    }
    if slices := k.split_k:
        size = f"size_t({m}) * {n}"
        words = {
            **{"stored": "float", "wrap": "split_k::Mainloop<", "unwrap": ">"},
            "target": "static_cast<float*>(workspace)",
            "add": " &&\n         split_k::add(static_cast<float*>(workspace), d, "
            f"{size}, {p.batch}, {slices}, pdl, stream) == cudaSuccess",
            "shape": f"m, n, Mainloop::slice_depth(k, {slices}), {slices} * batch",
            "operands": f"{{{operands}}}, k, {slices}",
            "workspace": f"{size} * {slices * p.batch} * sizeof(float)",
        }
    return _HOPPER.format(
        **{"p": p, "k": k, "m": m, "n": n, "a": a, "b": b, **words},
        d="Column" if k.swap_ab else "Row",
        remark="  // Swapped: the transpose of D, from B and A." if k.swap_ab else "",
        stride_a=f"depth, {one}" if a == "Row" else f"{one}, rows",
        stride_b=f"depth, {one}" if b == "Column" else f"{one}, columns",
        stride_d=f"{one}, rows" if k.swap_ab else f"columns, {one}",
        epilogue="" if pingpong else "Cooperative",
        mainloop="Pingpong" if pingpong else "Cooperative",
        scheduler="StreamK" if k.schedule == "stream_k" else "Persistent",
        raster=_RASTERS[k.raster],
        swizzle=k.swizzle or 1,
        pdl="true" if k.pdl else "false",
    )


def _multistage(p: Problem, k: Kernel) -> str:
    _, _, a, b = own_operands(p, k)
    (down, across), simt = warp_grid(k), p.dtype == "fp32"
    return _MULTISTAGE.format(
        **{"k": k, "a": a, "b": b, "warp_m": k.tile_m // down, "warp_n": k.tile_n // across},
        unit="Simt" if simt else "TensorOp",
        instruction="1, 1, 1" if simt else "16, 8, 16",
        alignment=1 if simt else 8,
    )
