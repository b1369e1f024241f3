"""Reaching targets, and running detached jobs on them. It knows nothing of models."""
