"""The kernel language, and the formulas and tiles that the CPU and CUDA kernels share."""
