"""Decides which tensors are stored, how, and by which kernel."""
