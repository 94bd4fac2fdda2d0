"""The code of the element-wise primitives."""
