"""The operations of the IR, each with its meaning."""
