"""Optional kernels for CPUs, which the machine's own C++ compiler builds at their first use."""
