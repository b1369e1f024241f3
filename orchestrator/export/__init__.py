"""Packing engines for what loads them: a Python program, Triton or DeepStream."""
