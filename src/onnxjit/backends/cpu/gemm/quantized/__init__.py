"""Products with weights that are quantized in blocks."""
