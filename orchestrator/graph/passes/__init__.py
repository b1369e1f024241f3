"""Passes over a graph. Each takes a `Graph` and returns another."""
