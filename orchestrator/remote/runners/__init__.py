"""The ways to start a job on a target."""
