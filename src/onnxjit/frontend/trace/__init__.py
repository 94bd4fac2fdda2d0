"""Runs instructions on symbolic tensors, and records the guards that the result needs."""
