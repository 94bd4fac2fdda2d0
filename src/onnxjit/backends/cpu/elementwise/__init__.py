"""Kernels that visit each element once."""
