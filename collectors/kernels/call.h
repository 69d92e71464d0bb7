// What a CUTLASS library is asked to run. collectors/cutlass.py mirrors it.
#pragma once

#include <cstddef>

struct Call {
  const void* a;
  const void* b;
  const void* c;  // Read only if beta is not 0.
  void* d;
  void* workspace;
  size_t workspace_bytes;
  cudaStream_t stream;
  int m, n, k, batch;
  float alpha, beta;  // For the multistage kernels. The rest is for Hopper's.
  int sm_count;
  int split_k;
  int raster;  // 0 for CUTLASS's choice, 1 along m, 2 along n.
  int swizzle;
  int pdl;
};
