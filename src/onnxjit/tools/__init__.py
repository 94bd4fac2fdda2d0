"""What the command line, the cluster and the benchmarks share beside sessions."""
