"""The compilers that the kernels are tested with, as values of the fixture `compiler`."""

import platform

NO_COMPILER = "false"
NARROWER_VECTORS = ["c++ -mno-avx512f", "c++ -mno-avx"] if platform.machine() == "x86_64" else []
