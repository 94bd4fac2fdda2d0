"""The driver, and the memory and streams that it gives."""
