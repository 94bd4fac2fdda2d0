"""What every layer shares: element types, errors, settings and the process's limits."""
