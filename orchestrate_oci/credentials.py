"""Finding a login as Docker does: through a credential helper, or in config.json itself."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional

from orchestrate_oci.address import DOCKER_HUB
from orchestrate_oci.errors import Denied

HELPER_SECONDS = 60
IDENTITY_TOKEN = "<token>"
"""The user's name in a login whose secret is an OAuth refresh token."""
_DOCKER_HUB_KEY = "https://index.docker.io/v1/"


class RegistryLogin(NamedTuple):
    user: str
    secret: str

    @property
    def basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()

    def __repr__(self) -> str:
        return "RegistryLogin(...)"


def docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def docker_login(host: str) -> Optional[RegistryLogin]:
    """This user's login for a registry."""
    path = docker_folder() / "config.json"
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Denied(f"{path} cannot be read: {error.strerror}") from None
    return login_in(content, host, str(path))


def login_in(config: bytes, host: str, origin: str) -> Optional[RegistryLogin]:
    """The login in the content of a config.json. `origin` names it in errors."""
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    try:
        settings = json.loads(config.strip() or b"{}")
        helper = (settings.get("credHelpers") or {}).get(key) or settings.get("credsStore")
        login = _ask_helper(helper, key) if helper else None
        return login or _stored(settings.get("auths") or {}, key)
    except (ValueError, TypeError, AttributeError):  # Their messages could quote the secret.
        raise Denied(f"{origin} is not in the form that `docker login` writes") from None


def _stored(auths: Dict[str, Any], key: str) -> Optional[RegistryLogin]:
    for name, entry in auths.items():
        if _host_of(name) != _host_of(key):
            continue
        if entry.get("identitytoken"):
            return RegistryLogin(IDENTITY_TOKEN, entry["identitytoken"])
        if entry.get("auth"):
            user, secret = base64.b64decode(entry["auth"]).decode().split(":", 1)
            return RegistryLogin(user, secret)
        if entry.get("password"):
            return RegistryLogin(entry.get("username", ""), entry["password"])
    return None


def _host_of(key: str) -> str:
    return re.sub(r"^https?://", "", key).partition("/")[0].lower()


def _ask_helper(name: str, key: str) -> Optional[RegistryLogin]:
    program = "docker-credential-" + name
    try:
        done = subprocess.run(
            [program, "get"],
            input=key.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=HELPER_SECONDS,
        )
    except OSError as error:
        raise Denied(f"{program}, which Docker's config names, cannot be run") from error
    except subprocess.TimeoutExpired:
        raise Denied(f"{program} gave no answer in {HELPER_SECONDS} s") from None
    if done.returncode and b"credentials not found" in done.stdout + done.stderr:
        return None
    try:
        reply = json.loads(done.stdout)
        return RegistryLogin(reply["Username"], reply["Secret"]) if reply["Secret"] else None
    except (ValueError, KeyError, TypeError):  # What it printed may hold a secret.
        raise Denied(f"{program} gave no login, and status {done.returncode}") from None
