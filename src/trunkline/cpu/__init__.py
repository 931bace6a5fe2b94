"""fp32 kernels for x86 CPUs, in C. They are used where a compiler is at hand, and nothing depends on them."""
