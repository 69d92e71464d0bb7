"""A worker with no GPU, on the real protocol. Its times are made up, and sizes trigger faults."""

import argparse
import ctypes
import os
import time
from dataclasses import asdict, replace

from collectors.protocol import Failed, serve
from perfmodel.core.errors import PerfmodelError
from perfmodel.core.gpu import find_gpu

CRASH, HANG, STICKY, NO_MEMORY = 1000666, 1000667, 1000668, 1000669


class StandIn:
    def __init__(self, arguments):
        if arguments.refuse:
            raise PerfmodelError("something else is using the GPU")
        self.arguments = arguments
        self.poisoned = False

    def device(self):
        gpu = find_gpu(self.arguments.card)
        gpu = replace(gpu, name=self.arguments.name or gpu.name)
        board = f"board-{os.environ.get('CUDA_VISIBLE_DEVICES', '')}-{self.arguments.device}"
        return {"description": asdict(gpu), "columns": {"board": board}, "count": 3}

    def measure(self, request):
        print("a library's chatter on standard output")
        time.sleep(self.arguments.delay)
        m = request["m"]
        if m == CRASH:
            ctypes.string_at(0)
        if m == HANG:
            time.sleep(60)
        if m == NO_MEMORY:
            raise Failed("out_of_memory", "CUDA out of memory")
        self.poisoned |= m == STICKY
        if self.poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        flop = 2 * m * request["n"] * request["k"] * request["batch"]
        moved = 2 * request["batch"] * (m * request["k"] + request["n"] * (m + request["k"]))
        return [{"status": "ok", "runtime_us": 3 + flop / 7e8 + moved / 2.5e6}]


parser = argparse.ArgumentParser()
for name in ("--vendor", "--gpu", "--name"):
    parser.add_argument(name)
parser.add_argument("--card", default="h100")
parser.add_argument("--device", default="0")
parser.add_argument("--delay", type=float, default=0)
parser.add_argument("--refuse", action="store_true")
serve(lambda: StandIn(parser.parse_args()))
