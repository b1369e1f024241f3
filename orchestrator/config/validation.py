"""Turning pydantic's errors into errors that name the place, the key and the remedy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from orchestrator.errors import InputError, suggest

ModelT = TypeVar("ModelT", bound=BaseModel)

# pydantic speaks of Python's types, which the user did not write.
_ADVICE = {
    "dict_type": "It should be a table, such as [hosts.NAME] or { key = value }",
    "int_type": "It should be a whole number",
    "string_type": "It should be text, in quotes",
    "tuple_type": "It should be a list: values in [square brackets], or [[NAME]] tables",
}


def validate(kind: type[ModelT], values: object, place: Callable[[str], str]) -> ModelT:
    """Build a `kind`. `place` says where the user wrote a dotted key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
        # A mistyped key also makes the right one missing, and the typo is the cause.
        problem = next((f for f in problems if f["type"] == "extra_forbidden"), problems[0])
        keys = [str(part) for part in problem["loc"] if _is_key(part)]
        is_unknown = problem["type"] == "extra_forbidden"
        if is_unknown and not _is_key(last := problem["loc"][-1]):
            keys.append(str(last))  # The user wrote it, whatever it looks like.
        where = place(".".join(keys))
        if is_unknown:
            known = set(_sibling_keys(kind, keys))
            hint = suggest(keys[-1], known)
            if isinstance(problem["input"], dict) and hint.startswith("Choose"):
                hint += ' A name with a dot in it needs quotes: [models."yolo-1.1"].'
            raise InputError(f"{where} is not a known key.", hint) from None
        if problem["type"] == "missing":
            raise InputError(f"{where} is missing.", "Add it.") from None
        advice = _ADVICE.get(problem["type"], problem["msg"])
        advice = advice.removeprefix("Value error, ").replace("Input should", "It should")
        raise InputError(
            f"{where} cannot be {problem['input']!r:.80}.", f"{advice[0].upper()}{advice[1:]}."
        ) from None


def _is_key(part: int | str) -> bool:
    """pydantic's locations also contain list positions, and the names of a union's types."""
    return isinstance(part, str) and "[" not in part and part != "float"


def _sibling_keys(annotation: Any, keys: Sequence[str]) -> Iterator[str]:
    if isinstance(annotation, type) and not get_args(annotation):
        fields = getattr(annotation, "model_fields", {})
        if len(keys) == 1:
            yield from fields
        elif keys[0] in fields:
            yield from _sibling_keys(fields[keys[0]].annotation, keys[1:])
    for inner in get_args(annotation):
        yield from _sibling_keys(inner, keys)
