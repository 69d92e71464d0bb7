"""Stands in for AMD's three tools. It takes only their real flags and prints their formats.

Its times are made up. While its timed loop runs, a file tells the stand-in sensor to read high.
"""

import argparse
import ast
import math
import sys
import time
from pathlib import Path

TOOL = Path(sys.argv[0]).name
SOLUTIONS = {-12: (256, 128), 31: (128, 128), 47: (64, 32), 90: (16, 64)}
TYPES = ["f16_r", "bf16_r", "f32_r", "f64_r", "i8_r", "i32_r"]


def microseconds(m, n, k, solution):
    if solution is None:
        return 1.1 * min(microseconds(m, n, k, s) for s in SOLUTIONS)
    tile_m, tile_n = SOLUTIONS[solution]
    waves = math.ceil(math.ceil(m / tile_m) * math.ceil(n / tile_n) / 304)
    step = tile_m * tile_n / 1.4e6 + (tile_m + tile_n) / 4e4
    return 6 + max(waves * k * step, 2 * (m * k + n * k + m * n) / 4e6)


parser = argparse.ArgumentParser(allow_abbrev=False)
if TOOL == "rocblas-gemm-tune":
    parser.add_argument("--yaml", type=Path, required=True)
    p = ast.literal_eval(parser.parse_args().yaml.read_text().removeprefix("- "))
    winner = min(SOLUTIONS, key=lambda s: microseconds(p["M"], p["N"], p["K"], s))
    print("transA,transB,M,N,batch_count,K,alpha,beta,lda,ldb,ldc,", end="")
    print("input_type,output_type,compute_type,solution_index")
    print(*(p[key] for key in ("transA", "transB", "M", "N")), 1, p["K"], 1, 0, sep=",", end=",")
    print(*(p[key] for key in ("lda", "ldb", "ldc", "a_type", "d_type")), "f32_r", winner, sep=",")
    sys.exit()

is_rocblas = TOOL == "rocblas-bench"
for flag in ("-m", "-n", "-k", "-i", "-j", "--batch_count", "--device", "--alpha", "--beta"):
    parser.add_argument(flag, type=int, required=True)
for x in "abcd":
    parser.add_argument(f"--ld{x}", type=int, default=128)
    parser.add_argument(f"--stride_{x}", type=int, default=16384)
    parser.add_argument(f"--{x}_type", choices=TYPES)
parser.add_argument("--compute_type", choices=TYPES)
parser.add_argument("--initialization", choices=["rand_int", "trig_float", "hpl"])
parser.add_argument("--solution_index", type=int)
for x in "AB":
    parser.add_argument(f"--transpose{x}" if is_rocblas else f"--trans{x}", dest=x, choices="NT")
if is_rocblas:
    parser.add_argument("-f", choices=["gemm_ex", "gemm_strided_batched_ex"])
    parser.add_argument("-v", type=int)
    parser.add_argument("--algo", type=int, default=0)
    parser.add_argument("--flush_memory_size", type=int, default=0)
else:
    parser.add_argument("--algo_method", choices=["heuristic", "all", "index"], default="heuristic")
    parser.add_argument("--rotating", type=int, default=0)
    for flag in ("-v", "--print_kernel_info", "--use_gpu_timer"):
        parser.add_argument(flag, action="store_true")
a = parser.parse_args()
assert (a.lda, a.ldb, a.ldc) == (a.m if a.A == "N" else a.k, a.k if a.B == "N" else a.n, a.m)
assert (a.stride_a, a.stride_b, a.stride_d) == (a.m * a.k, a.n * a.k, a.m * a.n)
assert 256 << 20 < (a.flush_memory_size if is_rocblas else a.rotating << 20) < 4 << 30

chosen = a.algo == 1 if is_rocblas else a.algo_method == "index"
solutions = [a.solution_index if chosen else None]
if not is_rocblas and a.algo_method == "all":
    solutions = list(SOLUTIONS)
if chosen and a.solution_index not in SOLUTIONS:
    sys.exit("error: rocblas_status_invalid_value")
times = {s: a.batch_count * microseconds(a.m, a.n, a.k, s) for s in solutions}
print(
    "rocBLAS version: 4.3.0.abc123" if is_rocblas else "hipBLASLt git version: abc123", flush=True
)
if (loop_s := a.i * times[solutions[0]] * 1e-6) > 2:
    time.sleep(1)  # Set-up, at idle power.
    (busy := Path(sys.argv[0]).with_name("busy")).touch()
    time.sleep(loop_s)
    busy.unlink()


def show(prefix, solution):
    sizes = f"{a.m},{a.n},{a.k}"
    gflops = 2e-3 * a.m * a.n * a.k / times[solution]
    if is_rocblas:
        print("transA,transB,M,N,K,alpha,lda,beta,ldb,ldc,ldd,batch_count,rocblas-Gflops,us")
        strides = f"1,{a.lda},0,{a.ldb},{a.ldc},{a.ldd},{a.batch_count}"
        print(f"{a.A},{a.B},{sizes},{strides}, {gflops:g}, {times[solution]:g}", flush=True)
        return
    tile_m, tile_n = SOLUTIONS[solution or 31]
    print(f"{prefix}transA,transB,grouped_gemm,batch_count,m,n,k,a_type,hipblaslt-Gflops,us")
    print(f"    {a.A},{a.B},0,{a.batch_count},{sizes},{a.a_type},{gflops:g},{times[solution]:g}")
    print(f"    --Solution index: {solution or 31}")
    print(
        f"    --kernel name:    Cijk_Alik_Bljk_BBS_MT{tile_m}x{tile_n}x32_GSU1_GSUAMB", flush=True
    )


for i, solution in enumerate(solutions):
    show(f"[{i}]:", solution)
if len(solutions) > 1:
    print("Winner: ")
    show("[0]:", min(times, key=times.get))
