"""Detached jobs on a target: submitting, following and collecting them."""
