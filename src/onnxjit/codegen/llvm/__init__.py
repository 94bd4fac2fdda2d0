"""Typed values and structured control flow over llvmlite, and the way to object code."""
