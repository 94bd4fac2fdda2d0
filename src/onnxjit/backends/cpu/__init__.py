"""Turns kernels into object code for processors."""
