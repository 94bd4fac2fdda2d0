"""Learns facts about a graph without changing it."""
