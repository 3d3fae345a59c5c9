"""Custom CPU kernels, each equivalent to a torch operator in values and gradients.

The CPU kernels are compiled by numba once for all shapes, and cached on disk. Other devices, float64 and tracing use
torch's operators with the same parameters. The kernels have no second derivatives. After editing a function that a
kernel imports, delete `__pycache__`, because numba tracks only the kernel's own file.
"""
