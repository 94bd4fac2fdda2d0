"""Operators that make, move or pick elements."""
