"""From a request to a stored and published engine."""
