"""The user's plugin libraries: the names they are delivered under, and what their headers say."""

import re
from collections.abc import Iterable
from pathlib import Path

from orchestrator.errors import Blocked, InputError
from orchestrator.text import require_file

_OUR_LIBRARIES = ("libyolo_layer.so", "libflattenconcat.so", "libparser.so")
_ELF_START = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_ELF_TYPE, _ELF_MACHINE = slice(16, 18), slice(18, 20)
_SHARED_OBJECT = 3
_MACHINES = {62: "x86_64", 183: "aarch64"}


def delivered_name(library: Path) -> str:
    """A name that is safe in a Makefile: `my-warp.so.1` becomes `libmy_warp.so`."""
    stem = re.sub(r"^lib|\.so(\.\d+)*$", "", library.name)
    return f"lib{re.sub('[^A-Za-z0-9_]', '_', stem) or 'plugins'}.so"


def library_role(name: str) -> str:
    """What a build's key calls the library that is delivered under `name`."""
    return f"plugin {name}"


def check_libraries(libraries: Iterable[Path]) -> None:
    """Raise `InputError` for a file that is no shared library, or whose name is taken."""
    named: dict[str, Path] = {}
    for library in libraries:
        _architecture_of(library)
        name = delivered_name(library)
        if name in _OUR_LIBRARIES:
            raise InputError(
                f"{library} would be delivered as {name}, which is one of orchestrate's own.",
                "Rename the file.",
            )
        if named.setdefault(name, library) != library:
            raise InputError(
                f"{named[name]} and {library} would both be delivered as {name}.",
                "Rename one, or leave it out.",
            )


def require_architecture(libraries: Iterable[Path], wanted: str, target: str) -> None:
    for library in libraries:
        if (found := _architecture_of(library)) != wanted:
            raise Blocked(
                f"{library} was compiled for {found}, but {target} is {wanted}.",
                f"Compile it for {wanted}, against that target's TensorRT.",
            )


def _architecture_of(library: Path) -> str:
    require_file(library)
    with library.open("rb") as file:
        header = file.read(_ELF_MACHINE.stop)
    kind, machine = (int.from_bytes(header[part], "little") for part in (_ELF_TYPE, _ELF_MACHINE))
    if not header.startswith(_ELF_START) or kind != _SHARED_OBJECT:
        raise InputError(
            f"{library} is not a shared library for 64-bit Linux.",
            "Give --plugin-library a .so file, linked with -shared.",
        )
    return _MACHINES.get(machine, "another CPU")
