"""What L1, the assembler and a warp's waits do to pairs of kernels that differ in one thing."""

import math
import shutil
from random import Random

import pandas as pd
import pytest

import perfmodel

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = """#include <mma.h>
#define I (blockIdx.x * blockDim.x + threadIdx.x)
__global__ void fields(const float* a, float* out) {
  float x = a[I];
  for (int j = 0; j < 3; ++j) out[3 * I + j] = x + j;
}
__global__ void fields_in_turn(const float* a, float* out) {
  for (int j = 0; j < 3; ++j) out[3 * I + j] = a[I] + j;
}
__global__ void either(const float* a, const float* b, float* out, int w) {
  const float* from = blockIdx.x % w ? a : b;
  out[I] = from[I];
}
__global__ void own_array(float* out, int w) {
  float own[16];
  for (int j = 0; j < 16; ++j) own[j] = I;
  for (int j = 0; j < w; ++j) own[(j + 1) % 16] += own[j * 3 % 16];
  out[I] = own[w % 16];
}
template <bool Exact> __global__ void roots(const float* a, float* out, int w) {
  float x = a[I], sum = 0;
  for (int j = 0; j < w; ++j) sum += Exact ? sqrtf(x + j) : rsqrtf(x + j);
  out[I] = sum;
}
__global__ void walk(const float* a, float* out, int w, int pitch) {
  float sum = 0;
  for (int j = 0; j < w; ++j) sum += a[I * pitch + j];
  out[I] = sum;
}
__global__ void fragment(const half* a, half* out) {
  using namespace nvcuda::wmma;
  nvcuda::wmma::fragment<accumulator, 16, 16, 16, half> tile;
  load_matrix_sync(tile, a + blockIdx.x * 1024, 64, mem_row_major);
  store_matrix_sync(out + blockIdx.x * 1024, tile, 64, mem_row_major);
}
"""
_random = Random(0)
SHARES = [_random.randint(2, 9) for _ in range(5)]
LAUNCHES = {
    "fields": ("fields", 32768, 256, ""),
    "fields_in_turn": ("fields_in_turn", 32768, 256, ""),
    "short": ("own_array", 512, 128, "w=100"),
    "long": ("own_array", 512, 128, "w=300"),
    "exact": ("roots<true>", 8, 64, "w=4096"),
    "rough": ("roots<false>", 8, 64, "w=4096"),
    "aligned": ("walk", 8, 32, "w=2048 pitch=2048"),
    "staggered": ("walk", 8, 32, "w=2048 pitch=2049"),
    "fragment": ("fragment", 100, 32, ""),
    **{f"either {i}": ("either", 32768, 256, f"w={w}") for i, w in enumerate(SHARES)},
}


@pytest.fixture(scope="module")
def found():
    launches = pd.DataFrame(LAUNCHES.values(), columns=["name", "grid", "block", "args"])
    table = perfmodel.load("h100").kernel(SOURCE, launches=launches)
    return table.set_axis(list(LAUNCHES))


def test_adjacent_stores_reach_l2_as_one_unless_a_load_parts_them(found):
    l2_bytes = found["pred_l2_bytes"]
    assert l2_bytes["fields"] == pytest.approx(1.5 * 16 * 32768 * 256, rel=0.15)
    assert l2_bytes["fields_in_turn"] > 2 * l2_bytes["fields"]


def test_blocks_that_read_one_of_two_buffers_move_what_a_copy_does(found):
    for i in range(len(SHARES)):
        row = found.loc[f"either {i}"]
        assert math.isfinite(row["pred_runtime_us"])
        assert row["pred_dram_read_bytes"] == pytest.approx(4 * 32768 * 256, rel=0.05)


def test_local_memory_is_written_through_to_l2(found):
    more = found["pred_l2_bytes"]["long"] - found["pred_l2_bytes"]["short"]
    assert more == pytest.approx(1.5 * 200 * 4 * 512 * 128, rel=0.05)


def test_exact_roots_do_not_overlap_in_a_warp(found):
    assert found["pred_runtime_us"]["exact"] > 2 * found["pred_runtime_us"]["rough"]


def test_lanes_on_staggered_rows_wait_in_every_step(found):
    assert found["pred_runtime_us"]["staggered"] > 1.5 * found["pred_runtime_us"]["aligned"]


def test_a_fragment_of_halves_asks_for_each_sector_twice(found):
    assert found["pred_l1_bytes"]["fragment"] == 100 * 2 * 2 * 16 * 16 * 2
