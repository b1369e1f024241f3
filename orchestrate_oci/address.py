"""The name of a repository in a registry."""

import re
from typing import NamedTuple, Optional

DOCKER_HUB = "docker.io"

# The repository's grammar is that of the OCI distribution specification.
_COMPONENT = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?"
_ADDRESS = re.compile(rf"(?:(https?|oci)://)?({_HOST})/({_COMPONENT}(?:/{_COMPONENT})*)/?")
_MAX_CHARACTERS = 255


class RepositoryAddress(NamedTuple):
    host: str
    name: str
    plain_http: bool = False

    @property
    def origin(self) -> str:
        host = "registry-1.docker.io" if self.host == DOCKER_HUB else self.host
        return f"{'http' if self.plain_http else 'https'}://{host}"

    def __str__(self) -> str:
        """As it is written in an image's reference."""
        return f"{self.host}/{self.name}"


def parse_repository(text: str) -> Optional[RepositoryAddress]:
    """Read `[http://]HOST[:PORT]/REPOSITORY`, or return None."""
    match = _ADDRESS.fullmatch(text) if len(text) <= _MAX_CHARACTERS else None
    if not match:
        return None
    scheme, host, port, name = match.groups()
    # As for Docker, `vision/engines` has no host.
    if not (re.search("[.:]", host) or host == "localhost") or int(port or 0) > 65535:
        return None
    return RepositoryAddress(host.lower(), name, scheme == "http")
