"""One module a workload. Each has `measure(scale)`, which yields its results."""
