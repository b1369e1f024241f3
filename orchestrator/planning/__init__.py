"""Pure functions that join a model, options and a target into a plan."""
