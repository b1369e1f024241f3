"""Bases for the immutable values that are read from users and written to the store."""

import hashlib
import json
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from orchestrator.text import one_line

Version = tuple[int, ...]
Text = Annotated[str, AfterValidator(one_line)]
"""Text from a device, made short and safe to print."""


class Setting(BaseModel):
    """A value that users write: an unknown key is a typo."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)


class Record(BaseModel):
    """A value that this program writes: an unknown key comes from a later release."""

    model_config = ConfigDict(frozen=True, extra="ignore", defer_build=True)


def parse_version(text: str) -> Version:
    """The leading numbers of a version: (8, 5, 2, 2) for `8.5.2.2-1+cuda11.4`."""
    numbers = re.match(r"\d+(\.\d+)*", text)
    return tuple(int(part) for part in numbers[0].split(".")) if numbers else ()


def digest_of(value: object) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
