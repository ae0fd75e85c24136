"""Checks a user's document against a pydantic model, and words the first fault for a person."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from gcodec.runtime.errors import GcodecError

_TOML_BYTES = 1 << 20


class Strict(BaseModel):
    """A part of a document that takes no unknown key and converts no value."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


def quoted(value: object) -> str:
    """A user's value as it can safely stand in a message."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()
    return text if len(text) <= 60 else text[:57] + "..."


def suggestion(word: object, valid: Iterable[object]) -> str:
    """Names the nearest valid spelling of `word`, or all of them when none is near."""
    choices = {str(choice): choice for choice in valid}
    nearest = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1)
    if nearest:
        return f"did you mean {quoted(choices[nearest[0]])}?"
    return "use one of " + ", ".join(quoted(choice) for choice in list(choices.values())[:20])


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _TOML_BYTES:
        raise GcodecError(f"the file is past the limit of {_TOML_BYTES >> 20} MiB")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise GcodecError(f"not valid TOML in UTF-8: {error}") from None


def validate[Document: Strict](model: type[Document], document: object) -> Document:
    """The document as `model`, or a `GcodecError` that starts with the path of the fault."""
    try:
        return model.model_validate(document)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and the misspelling is the better message.
        fault = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        raise GcodecError(_describe(fault, model.model_json_schema())) from None


def _describe(fault: ErrorDetails, root: Mapping[str, Any]) -> str:
    path, parent, schema = _follow(fault["loc"], root)
    kind, value = fault["type"], fault["input"]
    if kind == "extra_forbidden":
        return f"{path}: unknown key; {suggestion(fault['loc'][-1], parent['properties'])}"
    if kind == "missing":
        return f"{path}: this key is required; add it"
    if kind == "literal_error":
        return f"{path}: unknown value {quoted(value)}; {suggestion(value, schema.get('enum') or [schema['const']])}"
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        key, tags = schema["discriminator"]["propertyName"], schema["discriminator"]["mapping"]
        if key in value:
            return f"{path}.{key}: unknown value {quoted(value[key])}; {suggestion(value[key], tags)}"
        for near in difflib.get_close_matches(key, value, n=1):
            return f"{path}.{near}: unknown key; did you mean {quoted(key)}?"
        return f"{path}.{key}: this key is required; {suggestion('', tags)}"
    if kind in ("model_type", "model_attributes_type"):
        return f"{path or 'the top level'}: expected an object with keys, not {quoted(value)}"
    if kind == "less_than_equal":
        return f"{path}: {quoted(value)} is past the limit of {fault['ctx']['le']:,}"
    if kind == "too_long":
        return f"{path}: {len(value):,} items are past the limit of {fault['ctx']['max_length']:,}"
    if kind in ("too_short", "string_too_short"):
        return f"{path}: must not be empty"
    return f"{path}: {fault['msg'].removeprefix('Input ')}, not {quoted(value)}"


def _follow(
    location: tuple[int | str, ...], root: Mapping[str, Any]
) -> tuple[str, Mapping[str, Any], Mapping[str, Any]]:
    """The path of a location without pydantic's union tags, and the schemas of its parent and itself."""

    def resolve(schema: Any) -> Any:
        if isinstance(schema, str):
            return root["$defs"][schema.rpartition("/")[2]]
        if "anyOf" in schema:  # an optional value
            return resolve(schema["anyOf"][0])
        return resolve(schema["$ref"]) if "$ref" in schema else schema

    path, parent, schema = "", root, root
    for step in location:
        parent = schema
        if "discriminator" in schema:
            schema = resolve(schema["discriminator"]["mapping"][step])
        elif isinstance(step, int):
            path, schema = f"{path}[{step}]", resolve(schema["items"])
        else:
            path += f".{step}" if step.isidentifier() else f".{quoted(step)}"
            schema = resolve(schema.get("properties", {}).get(step) or schema.get("additionalProperties") or {})
    return path.removeprefix("."), parent, schema
