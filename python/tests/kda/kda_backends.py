"""The back ends that the tests run on, as pytest parameters."""

from typing import NamedTuple

import pytest
import torch


class Backend(NamedTuple):
    device: str
    dtype: torch.dtype

    def param(self, *others, name=None):
        label = f"{self.device}-{str(self.dtype).removeprefix('torch.')}"
        marks = [pytest.mark.gpu] if self.device == "cuda" else []
        return pytest.param(self, *others, id=f"{label}-{name}" if name else label, marks=marks)


CPU_FP32 = Backend("cpu", torch.float32)
CPU_BF16 = Backend("cpu", torch.bfloat16)
CUDA_BF16 = Backend("cuda", torch.bfloat16)
CUDA_FP16 = Backend("cuda", torch.float16)
BACKENDS = (CPU_FP32, CPU_BF16, CUDA_BF16, CUDA_FP16)


def on(*backends):
    return pytest.mark.parametrize("backend", [backend.param() for backend in backends])


on_every_backend = on(*BACKENDS)
on_each_device = on(CPU_FP32, CUDA_BF16)
