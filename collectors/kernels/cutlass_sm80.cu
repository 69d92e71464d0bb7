// One CUTLASS multistage GEMM for Ampere and later, with the interface of cutlass_sm90.cu.
// fp16 and bf16 run on the tensor cores, and fp32 on the plain ones.
#include <cstdio>
#include <type_traits>

#include "cutlass/cutlass.h"
#include "cutlass/gemm/device/gemm_universal.h"
#include "cutlass/version.h"

namespace {

using Half = std::conditional_t<PM_FP16, cutlass::half_t, cutlass::bfloat16_t>;
using Element = std::conditional_t<PM_FP32, float, Half>;
template <bool RowMajor>
using Storage =
    std::conditional_t<RowMajor, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>;
constexpr int kAlignment = PM_FP32 ? 1 : 8;

using cutlass::gemm::GemmShape;
using Gemm = cutlass::gemm::device::GemmUniversal<
    Element, Storage<PM_A_ROW_MAJOR>, Element, Storage<PM_B_ROW_MAJOR>, Element, Storage<true>,
    float, std::conditional_t<PM_FP32, cutlass::arch::OpClassSimt, cutlass::arch::OpClassTensorOp>,
    cutlass::arch::Sm80, GemmShape<PM_TILE_M, PM_TILE_N, PM_TILE_K>,
    GemmShape<PM_TILE_M / PM_WARPS_M, PM_TILE_N / PM_WARPS_N, PM_TILE_K>,
    std::conditional_t<PM_FP32, GemmShape<1, 1, 1>, GemmShape<16, 8, 16>>,
    cutlass::epilogue::thread::LinearCombination<Element, kAlignment, float, float>,
    cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, PM_STAGES, kAlignment,
    kAlignment>;

}  // namespace

extern "C" const char* describe() {
  static char text[512];
  using T = Gemm::ThreadblockShape;
  std::snprintf(text, sizeof text,
                R"({"tile_m":%d,"tile_n":%d,"tile_k":%d,"cluster_m":1,"cluster_n":1,"stages":%d,)"
                R"("warps":%d,"smem_bytes":%d,"cutlass_version":"%d.%d.%d",)"
                R"("nvcc_version":"%d.%d.%d"})",
                T::kM, T::kN, T::kK, Gemm::kStages, Gemm::GemmKernel::kThreadCount / 32,
                int(sizeof(Gemm::GemmKernel::SharedStorage)), CUTLASS_MAJOR, CUTLASS_MINOR,
                CUTLASS_PATCH, __CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__);
  return text;
}

extern "C" const char* launch(const void* a, const void* b, void* d, int m, int n, int k, int batch,
                              void* workspace, size_t, int, cudaStream_t stream) {
  using Mode = cutlass::gemm::GemmUniversalMode;
  const int64_t rows = m, columns = n, depth = k;
  Gemm::Arguments arguments(batch > 1 ? Mode::kBatched : Mode::kGemm, {m, n, k}, batch,
                            {1.0f, 0.0f}, a, b, d, d,
                            rows * depth, depth * columns, rows * columns, rows * columns,
                            PM_A_ROW_MAJOR ? depth : rows, PM_B_ROW_MAJOR ? columns : depth,
                            columns, columns);
  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = Gemm()(arguments, workspace, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
