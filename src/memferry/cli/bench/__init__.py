"""Benchmarks that time memferry, its peers and the link in one run, and check the bytes."""
