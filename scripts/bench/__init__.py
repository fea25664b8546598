"""Benchmarks. Each one fails unless all contenders end with the same result."""
