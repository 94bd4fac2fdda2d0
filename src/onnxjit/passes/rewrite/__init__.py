"""Replaces parts of a graph by equal ones that cost less."""
