"""The disk cache of compiled models."""
