"""A model's files as they were when a command first opened them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from orchestrator.errors import InputError
from orchestrator.files import Signature, signature_of, wait_for_next_tick

Result = TypeVar("Result")


class InputChanged(InputError):
    """An input no longer has the bytes that the command read or hashed."""

    @classmethod
    def of(cls, roles: Iterable[str]) -> "InputChanged":
        changes = ", ".join(f"{role.replace('_', ' ')} changed" for role in roles)
        return cls(f"Since the command began, {changes}.", "Run the command again.")


class InputFiles(Mapping[str, Path]):
    """Paths by role. Add each file before it is read, so that any later change shows."""

    def __init__(self, paths: Mapping[str, Path] | None = None) -> None:
        self._paths: dict[str, Path] = {}
        self._signatures: dict[str, list[Signature]] = {}
        self._results: dict[Hashable, Any] = {}
        for role, path in (paths or {}).items():
            self.add(role, path)

    def add(self, role: str, path: Path) -> Path:
        if role not in self._paths:
            self._paths[role], self._signatures[role] = path, _signatures(path)
            with suppress(OSError):  # Its reader says what is wrong with it.
                wait_for_next_tick(path, however_coarse=True)
        return self._paths[role]

    def size_of(self, role: str) -> int:
        return self._signatures[role][0].size

    @property
    def total_bytes(self) -> int:
        """Their size when they were added, even if they are gone by now."""
        return sum(map(self.size_of, self))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise if the files have changed when the block ends, in place of any error of its own."""
        try:
            yield
        except Exception:
            self._require_unchanged()
            raise
        self._require_unchanged()

    def once(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        """Keep the first result, so that every hash of one command describes the same bytes."""
        if key not in self._results:
            self._results.setdefault(key, compute())
        return cast(Result, self._results[key])

    def _require_unchanged(self) -> None:
        if changed := [role for role in self if _signatures(self[role]) != self._signatures[role]]:
            raise InputChanged.of(changed)

    def __getitem__(self, role: str) -> Path:
        return self._paths[role]

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)


def _signatures(path: Path) -> list[Signature]:
    """Of the file, and of any link to it, which may be pointed elsewhere and back."""
    try:
        return [signature_of(path), signature_of(path, follow_symlinks=False)]
    except OSError:
        return []
