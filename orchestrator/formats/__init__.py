"""Model formats: a package for each, which turns its files into a graph."""
