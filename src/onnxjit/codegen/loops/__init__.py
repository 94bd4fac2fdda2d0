"""Turns a kernel's tensors into expressions, and emits them inside loops."""
