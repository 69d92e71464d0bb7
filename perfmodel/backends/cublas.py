"""cuBLAS's default kernel, which is what `torch.matmul` runs."""

from perfmodel.backends import pytorch
from perfmodel.backends.base import Backend, only
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel
from perfmodel.core.operation import Operation
from perfmodel.core.problem import Problem


class Cublas(Backend):
    name = "cublas"
    vendor = "nvidia"
    takes_bias = True
    takes_any_kind = True

    def complete(self, kernel: Kernel, operation: Operation, gpu: Gpu) -> Kernel:
        return only(kernel)

    def alignment(self, kernel: Kernel, operation: Operation) -> int:
        return 16 if operation.dtype.startswith("fp8") else 1

    def candidates(self, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [] if pytorch.demands(self.name, problem) else super().candidates(problem, gpu)

    def minds_alignment(self, kernel: Kernel, operation: Operation) -> bool:
        return operation.dtype not in ("fp32", "fp64")

    def unaligned_below(self, operation: Operation) -> int:
        return 0 if operation.dtype == "fp32" else 16
