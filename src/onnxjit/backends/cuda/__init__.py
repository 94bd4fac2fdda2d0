"""The back end for NVIDIA GPUs: kernels in PTX, cuBLAS and cuDNN, and what runs them."""
