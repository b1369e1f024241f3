"""The ways in which a registry fails. No message holds a credential or a signed address."""

from typing import Optional


class RegistryError(Exception):
    """The base of the others, and a refusal that fits none of them, such as a full quota."""


class Unavailable(RegistryError):
    """It did not answer, or answered that it cannot now. Trying again may help."""

    def __init__(self, message: str, retry_after: Optional[float] = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class TimedOut(Unavailable):
    pass


class Untrusted(RegistryError):
    """TLS could not be set up."""


class Denied(RegistryError):
    """The credentials are missing, wrong or not enough."""


class NotFound(RegistryError):
    pass


class Corrupt(RegistryError):
    """What it sent is not what was asked for."""
