// One CUTLASS 3 GEMM for Hopper, D = A x B, behind a C interface.
// The build passes the configuration as integer PM_* macros.
#include <cstdio>
#include <type_traits>

#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass/util/packed_stride.hpp"
#include "cutlass/version.h"

namespace {

using Element = std::conditional_t<PM_FP16, cutlass::half_t, cutlass::bfloat16_t>;
template <bool RowMajor>
using Storage =
    std::conditional_t<RowMajor, cutlass::layout::RowMajor, cutlass::layout::ColumnMajor>;
constexpr int kAlignment = 8;

using Tile = cute::Shape<cute::Int<PM_TILE_M>, cute::Int<PM_TILE_N>, cute::Int<PM_TILE_K>>;
using Cluster = cute::Shape<cute::Int<PM_CLUSTER_M>, cute::Int<PM_CLUSTER_N>, cute::_1>;
using MainloopSchedule =
    std::conditional_t<PM_PINGPONG, cutlass::gemm::KernelTmaWarpSpecializedPingpong,
                       cutlass::gemm::KernelTmaWarpSpecializedCooperative>;
using EpilogueSchedule = std::conditional_t<PM_PINGPONG, cutlass::epilogue::TmaWarpSpecialized,
                                            cutlass::epilogue::TmaWarpSpecializedCooperative>;
using Scheduler = std::conditional_t<PM_STREAM_K, cutlass::gemm::StreamKScheduler,
                                     cutlass::gemm::PersistentScheduler>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
    cutlass::epilogue::collective::EpilogueTileAuto, float, float,
    void, Storage<true>, kAlignment,
    Element, Storage<true>, kAlignment, EpilogueSchedule>::CollectiveOp;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    Element, Storage<PM_A_ROW_MAJOR>, kAlignment,
    Element, Storage<PM_B_ROW_MAJOR>, kAlignment, float, Tile, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    MainloopSchedule>::CollectiveOp;

using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                    Epilogue, Scheduler>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

}  // namespace

// What was compiled, as JSON, read from the kernel's own types.
extern "C" const char* describe() {
  static char text[512];
  using T = Kernel::TileShape;
  using C = Kernel::ClusterShape;
  std::snprintf(text, sizeof text,
                R"({"tile_m":%d,"tile_n":%d,"tile_k":%d,"cluster_m":%d,"cluster_n":%d,"stages":%d,)"
                R"("smem_bytes":%d,"cutlass_version":"%d.%d.%d","nvcc_version":"%d.%d.%d"})",
                int(cute::size<0>(T{})), int(cute::size<1>(T{})), int(cute::size<2>(T{})),
                int(cute::size<0>(C{})), int(cute::size<1>(C{})), Mainloop::DispatchPolicy::Stages,
                int(Kernel::SharedStorageSize), CUTLASS_MAJOR, CUTLASS_MINOR, CUTLASS_PATCH,
                __CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__);
  return text;
}

// Queues one product. Returns null, or the reason why nothing was queued.
extern "C" const char* launch(const void* a, const void* b, void* d, int m, int n, int k, int batch,
                              void* workspace, size_t workspace_bytes, int sm_count,
                              cudaStream_t stream) {
  auto stride_a = cutlass::make_cute_packed_stride(Kernel::StrideA{}, {m, k, batch});
  auto stride_b = cutlass::make_cute_packed_stride(Kernel::StrideB{}, {n, k, batch});
  auto stride_d = cutlass::make_cute_packed_stride(Kernel::StrideD{}, {m, n, batch});
  cutlass::KernelHardwareInfo hardware;
  hardware.sm_count = sm_count;
  Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {m, n, k, batch},
      {static_cast<const Element*>(a), stride_a, static_cast<const Element*>(b), stride_b},
      {{1.0f, 0.0f}, nullptr, stride_d, static_cast<Element*>(d), stride_d},
      hardware};

  cutlass::Status status = Gemm::can_implement(arguments);
  if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);
  if (Gemm::get_workspace_size(arguments) > workspace_bytes) return "workspace too small";
  Gemm gemm;
  // Stream-K needs its barriers cleared before every launch, so that is part of its time.
  status = gemm.initialize(arguments, workspace, stream);
  if (status == cutlass::Status::kSuccess) status = gemm.run(stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
