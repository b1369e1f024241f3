"""A client for OCI registries, shared by the host and by the pods that it starts.

A pod has only its builder image, so this needs nothing but Python 3.6's standard library.
"""
