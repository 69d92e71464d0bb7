"""cuBLAS's default kernel, which is what `torch.matmul` runs."""

from perfmodel.backends.base import Backend, allow_only
from perfmodel.core.gpu import Gpu
from perfmodel.core.kernel import Kernel


class Cublas(Backend):
    name = "cublas"
    vendor = "nvidia"

    def complete(self, kernel: Kernel, dtype: str, gpu: Gpu) -> Kernel:
        allow_only(kernel)
        return Kernel(self.name)

    def alignment(self, kernel: Kernel, dtype: str) -> int:
        return 16 if dtype == "fp8" else 1

    def minds_alignment(self, kernel: Kernel, dtype: str) -> bool:
        return dtype not in ("fp32", "fp64")
