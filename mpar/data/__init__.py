"""Sources of samples, and which sample goes where."""
