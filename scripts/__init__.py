"""Benchmarks and checks that drive the built binary from outside."""
