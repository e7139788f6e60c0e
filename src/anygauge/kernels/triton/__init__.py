"""The CUDA side of the kernels. Imported only where Triton can run."""
