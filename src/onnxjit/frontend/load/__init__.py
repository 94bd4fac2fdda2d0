"""Reads and checks a model's files, and gives the model as plain data."""
