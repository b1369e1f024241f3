"""A parser for protobuf's text format that keeps each field's line number."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from orchestrator.errors import InputError, suggest
from orchestrator.text import read_text

MAX_PROTOTXT_BYTES = 4 << 20
MAX_NESTING = 16
_FLOAT32_MAX = 3.4e38

_TOKEN = re.compile(
    r"""(?P<newline>\n) | (?P<blank>[^\S\n]+ | \#.*)
    | (?P<string>"[^"\\\n]*(?:\\.[^"\\\n]*)*" | '[^'\\\n]*(?:\\.[^'\\\n]*)*')
    | (?P<word>[A-Za-z0-9_.+-]+) | (?P<mark>.)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))")
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,8})")
_CLOSERS = {"{": "}", "<": ">"}
_TRUE, _FALSE = ("true", "True", "t", "1"), ("false", "False", "f", "0")

T = TypeVar("T")


class Token(NamedTuple):
    kind: str
    text: str
    line: int

    def __str__(self) -> str:
        return "the end of the file" if self.kind == "end" else repr(self.text[:40])


@dataclass
class Block:
    """The fields between two braces. It records which are read, for `refuse_others`."""

    path: Path
    line: int
    fields: dict[str, list[Token | Block]] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.fields

    def error(self, cause: str, remedy: str = "Correct that line.", key: str = "") -> InputError:
        line = self.fields[key][-1].line if key in self.fields else self.line
        return _error(self.path, line, cause, remedy)

    def blocks(self, key: str) -> list[Block]:
        return self._values(key, Block, "a block in braces")

    def block(self, key: str) -> Block:
        """The one block of that name, or an empty one."""
        self._refuse_repeats(key)
        return (self.blocks(key) or [Block(self.path, self.line)])[0]

    def texts(self, key: str) -> list[str]:
        texts = [token.text for token in self._tokens(key)]
        if not all(text.isprintable() for text in texts):
            raise self.error(f"`{key}` holds a control character", key=key)
        return texts

    def text(self, key: str, default: str = "") -> str:
        self._refuse_repeats(key)
        return (self.texts(key) or [default])[0]

    def integers(self, key: str, least: int | None = None) -> list[int]:
        tokens = self._tokens(key)
        for token in tokens:
            if not _INTEGER.fullmatch(token.text):
                raise self._bad_value(key, token, "a whole number of up to 9 digits")
            if least is not None and int(token.text) < least:
                raise self._bad_value(key, token, f"{least} or more")
        return [int(token.text) for token in tokens]

    def integer(self, key: str, default: int | None = None, least: int | None = None) -> int:
        """A field with no default is required."""
        self._refuse_repeats(key)
        if values := self.integers(key, least):
            return values[0]
        if default is None:
            raise self.error(f"`{key}` is missing", "Add it.")
        return default

    def numbers(self, key: str) -> list[float]:
        return [self._number(key, token) for token in self._tokens(key)]

    def number(self, key: str, default: float) -> float:
        self._refuse_repeats(key)
        return (self.numbers(key) or [default])[0]

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, _TRUE + _FALSE, str(default)) in _TRUE

    def choice(self, key: str, names: tuple[str, ...], default: str, first: int = 0) -> str:
        """An enum, which may be written as its number: `names` counts up from `first`."""
        value = self.text(key, default)
        if value in names:
            return value
        if value in map(str, range(first, first + len(names))):
            return names[int(value) - first]
        raise self.error(f"`{key}` cannot be {value[:40]!r}", suggest(value[:40], names), key)

    def refuse_others(self, harmless: Collection[str] = ()) -> None:
        """Raise for a field that nothing has read, since ignoring it may change the maths."""
        for key in self.fields:
            if key not in self._asked and key not in harmless:
                remedy = suggest(key[:40], self._asked) if self._asked else "Remove it."
                raise self.error(f"the parameter `{key[:40]}` is not supported here", remedy, key)

    def _tokens(self, key: str) -> list[Token]:
        return self._values(key, Token, "a value, not a block")

    def _values(self, key: str, kind: type[T], wanted: str) -> list[T]:
        values = self.fields[key] if key in self else []
        matching: list[T] = [value for value in values if isinstance(value, kind)]
        if len(matching) != len(values):
            raise self.error(f"`{key}` must be {wanted}", key=key)
        return matching

    def _number(self, key: str, token: Token) -> float:
        try:
            number = float(token.text.rstrip("fF"))
        except ValueError:
            raise self._bad_value(key, token, "a number") from None
        if not abs(number) <= _FLOAT32_MAX:
            raise self._bad_value(key, token, "a finite number")
        return number

    def _refuse_repeats(self, key: str) -> None:
        if len(self.fields.get(key, ())) > 1:
            raise self.error(f"`{key}` is given more than once", "Keep one.", key)

    def _bad_value(self, key: str, token: Token, wanted: str) -> InputError:
        return _error(self.path, token.line, f"`{key}` must be {wanted}, not {token}")


def read_prototxt(path: Path) -> Block:
    return _Parser(path, read_text(path, MAX_PROTOTXT_BYTES)).block(line=1, closer="", depth=0)


class _Parser:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._tokens = _tokenise(text)
        self._next = next(self._tokens)

    def block(self, line: int, closer: str, depth: int) -> Block:
        if depth > MAX_NESTING:
            raise _error(self._path, line, f"blocks are nested more than {MAX_NESTING} deep")
        block = Block(self._path, line)
        while not self._accept(closer):
            if self._next.kind == "end":
                if not closer:
                    break
                raise _error(self._path, line, "this block is never closed", f"Add its `{closer}`.")
            if self._next.kind != "word":
                raise self._expected("a field's name")
            name = self._take()
            if values := self._values(name, depth):
                block.fields.setdefault(name.text, []).extend(values)
            self._accept(",", ";")
        return block

    def _values(self, name: Token, depth: int) -> list[Token | Block]:
        if not self._accept(":") and self._next.text not in _CLOSERS:
            raise self._expected(f"`:` or `{{` after {name}")
        if not self._accept("["):
            return [self._value(name, depth)]
        values: list[Token | Block] = []
        while not self._accept("]"):
            if values and not self._accept(","):
                raise self._expected("`,` or `]`")
            values.append(self._value(name, depth))
        return values

    def _value(self, name: Token, depth: int) -> Token | Block:
        if self._next.kind in ("word", "string"):
            return self._take()
        if self._next.text in _CLOSERS:
            return self.block(name.line, _CLOSERS[self._take().text], depth + 1)
        raise self._expected(f"a value for {name}")

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _accept(self, *marks: str) -> bool:
        found = self._next.kind == "mark" and self._next.text in marks
        if found:
            self._take()
        return found

    def _expected(self, what: str) -> InputError:
        return _error(self._path, self._next.line, f"expected {what}, but found {self._next}")


def _tokenise(text: str) -> Iterator[Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "newline":
            line += 1
        elif match.lastgroup == "string":
            raw = _ESCAPE.sub(_unescape, match[0][1:-1].encode())
            yield Token("string", raw.decode(errors="replace"), line)
        elif match.lastgroup != "blank":
            yield Token(str(match.lastgroup), match[0], line)
    yield Token("end", "", line)


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, letter = match.groups()
    if letter:
        return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(letter, letter)
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def _error(path: Path, line: int, cause: str, remedy: str = "Correct that line.") -> InputError:
    return InputError(f"{path}:{line}: {cause}.", remedy)
