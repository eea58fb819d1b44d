"""Hybrid against its peers. Run `python -m benchmarks` from a checkout; docs/performance.md has the rules."""
