"""cuBLAS and cuDNN."""
