"""Changing a user's files while a command runs."""

from pathlib import Path


def at_stage(name, action):
    """A listener that calls `action` the first time that a stage with that beginning starts."""
    calls = []

    def listener(event):
        if event.kind == "stage" and event.text.startswith(name) and not calls:
            calls.append(event)
            action()

    listener.calls = calls
    return listener


def altered(path):
    """Its bytes, with some in the middle, which in a model are weights, set to zero."""
    content = Path(path).read_bytes()
    middle = len(content) // 2
    count = min(64, middle)
    return content[:middle] + bytes(count) + content[middle + count :]


def rewrite(path):
    Path(path).write_bytes(altered(path))


def rename_over(path):
    Path(f"{path}.new").write_bytes(altered(path))
    Path(f"{path}.new").replace(path)


def delete(path):
    Path(path).unlink()
