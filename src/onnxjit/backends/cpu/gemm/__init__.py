"""GEMM: a left side of M rows by K, times a right side of K by N columns.

A rule chooses a `MicroKernelType`, which packs the right side in panels of a few vectors' width.
The driver makes a task of each panel and block of rows. Within a task, K is cut into blocks that
fit the cache and the rows into tiles that fit the registers, and a micro-kernel computes each tile.
"""
