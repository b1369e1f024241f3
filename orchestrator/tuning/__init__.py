"""Measuring engines, to choose among them and to tune one: `compare` and `profile`."""
