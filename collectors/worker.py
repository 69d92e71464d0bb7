"""The worker process: `python -m collectors.worker [--vendor V] [--device N] [--gpu G]`."""

import argparse
from importlib.util import find_spec

from collectors.protocol import Collector, serve
from perfmodel.core.errors import PerfmodelError


def open_collector(vendor: str, index: int, description: str | None) -> Collector:
    if vendor == "amd":
        from collectors.amd import AmdCollector

        return AmdCollector(index, description)
    for module, package in ("torch", "torch"), ("pynvml", "nvidia-ml-py"):
        if find_spec(module) is None:
            raise PerfmodelError(
                f"collecting needs an NVIDIA GPU and the package {package}, which is missing. "
                "In perfmodel's checkout, run: pip install '.[collect]'"
            )
    from collectors.nvidia import NvidiaCollector

    return NvidiaCollector(index, description)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--vendor", default="nvidia")
    parser.add_argument("--device", type=int, default=0)
    parser.add_argument("--gpu", help="a name or description, in place of recognising the card")
    arguments = parser.parse_args()
    serve(lambda: open_collector(arguments.vendor, arguments.device, arguments.gpu))
