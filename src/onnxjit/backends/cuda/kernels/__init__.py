"""The rules and templates that generate PTX."""
