"""Connections, and the requests that arrive on them."""
