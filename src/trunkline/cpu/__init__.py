"""Optional fp32 kernels for x86 CPUs, written in C. Without a compiler, the library uses plain torch."""
