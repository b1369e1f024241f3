"""Running a command on a machine, locally or over SSH."""
