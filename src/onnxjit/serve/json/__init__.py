"""Requests and replies in JSON."""
