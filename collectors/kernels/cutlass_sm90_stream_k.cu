// CUTLASS 4.2's stream-K scheduler does not compile with dependent launch switched on.
// Its headers come first here, so they do not see the macro that cutlass_sm90.cu defines.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "cutlass/cutlass.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass_sm90.cu"
