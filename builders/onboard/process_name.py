"""Renaming this process, so that a `restart` such as `pkill -f python` does not end it."""

from contextlib import suppress

_ARGUMENTS = slice(45, 47)  # Their first and last address, among the fields after the name.


def rename(name: str) -> None:
    """Change the name that `killall` and `pkill` match, and the arguments that `pkill -f` does."""
    with suppress(OSError, ValueError):  # Only Linux has these files.
        with open("/proc/self/comm", "w") as comm:
            comm.write(name)
        with open("/proc/self/stat") as stat:
            start, end = map(int, stat.read().rpartition(")")[2].split()[_ARGUMENTS])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(name.encode()[: end - start - 1].ljust(end - start, b"\0"))
