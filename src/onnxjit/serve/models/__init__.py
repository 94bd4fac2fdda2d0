"""The loaded models, and the workers that run them."""
