"""What stands beside the package: candidates for its referee, the benchmark, and the GPU check."""
