"""Long measurements of growth, size, crashes and crowding. See docs/benchmarks.md."""
