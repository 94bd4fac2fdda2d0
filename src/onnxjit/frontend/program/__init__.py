"""Lays a graph out as a flat list of instructions, with jumps for branches and loops."""
