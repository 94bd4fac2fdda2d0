"""Reductions, softmax, normalisation and running totals."""
