"""Field types for pydantic that take input as people type it, and the message for a value that they refuse."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers

T = TypeVar("T")

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class UnquotedError(ValueError):
    """A validator's error whose message leaves the value out. ``key`` names the item of a dict that is at fault."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


def validate(kind: Any, value: object, name: str = "", spellings: Mapping[str, str] | None = None) -> Any:
    """Return the value as pydantic reads it for the type ``kind``, or raise ``InvalidJob`` for its first error.

    :param name: What the message calls the value. Without a name, the message starts at the field's own.
    :param spellings: How the user wrote the names of the value's fields.
    """
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    for key in (*problem["loc"], getattr(cause, "key", None)):
        if isinstance(key, str):
            written = (spellings or {}).get(key, key).partition("=")[0]  # What follows an equals sign may be a secret.
            name = f'{name}["{written}"]' if name else written
        elif key is not None:
            name += f"[{key}]"
    quoted = "" if isinstance(cause, UnquotedError) else f"={parsers.shown(problem['input'])}"
    raise InvalidJob(f"{name}{quoted} {cause or 'is not valid: ' + problem['msg']}")


def parsed_by(parser: Callable[[Any], object]) -> GetPydanticSchema:
    """Return an annotation that leaves a field wholly to a parser, so that pydantic need not know its type.

    A number takes ``BeforeValidator`` instead, which keeps the bounds that its ``Field`` sets.
    """
    return GetPydanticSchema(lambda *_: core_schema.no_info_plain_validator_function(parser))


def secret(parser: Callable[[Any], T]) -> Callable[[Any], T]:
    """Wrap a parser so that its errors do not quote the value."""

    def parse(value: object) -> T:
        try:
            return parser(value)
        except (ValidationError, UnquotedError):  # These name a part of the value.
            raise
        except ValueError as error:
            raise UnquotedError(str(error)) from None

    return parse


Text = Annotated[str, parsed_by(parsers.text)]
Boolean = Annotated[bool, BeforeValidator(parsers.boolean)]
Count = Annotated[int, BeforeValidator(parsers.count)]
Positive = Annotated[int, BeforeValidator(parsers.positive)]
Megabytes = Annotated[int, BeforeValidator(parsers.megabytes)]
#: A number that is not negative, or a duration as its seconds.
Seconds = Annotated[float, BeforeValidator(parsers.number)]
Names = Annotated[tuple[str, ...], parsed_by(collection_parsers.names)]
#: Options for a command. One string is split as a shell would split it.
Flags = Annotated[tuple[str, ...], parsed_by(collection_parsers.flags)]
AnyDict = Annotated[dict[str, Any], parsed_by(secret(collection_parsers.mapping))]
