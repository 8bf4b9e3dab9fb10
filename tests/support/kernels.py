"""The compilers that the kernels are tested with, as values of the fixture `compiler`."""

import torch

NO_COMPILER = "false"
NARROWER_VECTORS = {
    "AVX512": ["c++ -mno-avx512f", "c++ -mno-avx"],
    "AVX2": ["c++ -mno-avx"],
}.get(torch.backends.cpu.get_cpu_capability(), [])
