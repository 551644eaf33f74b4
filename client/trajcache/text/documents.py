"""JSON from outside: read within limits, and refused in one line that says where the fault is."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec

from trajcache.errors import InvalidInput

T = TypeVar("T")

MOST_BYTES = 64 << 20
MOST_TRAJECTORY_BYTES = 1 << 30
MOST_DEPTH = 64
_SPACE = re.compile(r"[\s\ufeff]*")
_JSON_WORDS = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class TooLarge(InvalidInput):
    pass


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    """A file past the limit is refused unread, and a pipe as soon as it passes it."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size <= most and len(data := file.read(most + 1)) <= most:
                return data
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    raise TooLarge(f"{path}: larger than the limit of {most >> 20} MiB")


def parse(data: bytes, source: str) -> Any:
    """Parse JSON. A repeated key is left for `check_values`, whose caller can name the place."""
    try:
        return json.loads(data, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise _not_json(source, error) from None


def load(path: Path, most: int = MOST_BYTES) -> Any:
    return parse(read_bytes(path, most), str(path))


def parse_all(data: bytes, source: str) -> Iterator[Any]:
    """Each of the documents that follow one another, as in JSON Lines."""
    decoder, at = json.JSONDecoder(), 0
    try:
        text = utf8(data).decode()
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            document, at = decoder.raw_decode(text, space.end())
            yield document
    except (ValueError, RecursionError) as error:
        raise _not_json(source, error) from None


def utf8(data: bytes) -> bytes:
    """JSON in any of its encodings, as UTF-8 with no byte order mark. Raises UnicodeError."""
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def repeated_key(data: bytes) -> str:
    """The path to a key that is given twice, if any is. It never builds the document, which may be large."""

    def way_in(value: Any) -> str:
        if type(value) is list:
            return next((f"[{at}]{way}" for at, item in enumerate(value) if (way := way_in(item))), "")
        return value if type(value) is _Path else ""

    def unique(pairs: list[tuple[str, Any]]) -> str | None:
        seen = set()
        for key, value in pairs:
            if (way := "" if key in seen else way_in(value)) or key in seen:
                return _Path(f".{key}{way}")
            seen.add(key)
        return None

    return way_in(json.loads(data, object_pairs_hook=unique))


class _Path(str):
    """Told apart from the document's own strings."""


def _not_json(source: str, error: Exception) -> InvalidInput:
    if isinstance(error, RecursionError):
        return InvalidInput(f"{source}: nested deeper than {MOST_DEPTH} levels")
    if isinstance(error, json.JSONDecodeError):
        if not error.doc.strip():
            return InvalidInput(f"{source}: is empty, so it is not JSON")
        found = error.doc[error.pos : error.pos + 12]
        place = f"line {error.lineno}, column {error.colno}, at {repr(found) if found else 'the end'}"
        hint = ""
        if found.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
            hint = "; remove the trailing comma before it"
        elif found.startswith(("//", "/*", "#")):
            hint = "; JSON has no comments"
        return InvalidInput(f"{source}: not JSON: {error.msg} ({place}){hint}")
    return InvalidInput(f"{source}: not JSON: {error}")


class _Repeated(dict[str, Any]):
    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    repeated = _Repeated(members)
    repeated.key = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return repeated


def refuse(where: str, field: str, problem: str) -> NoReturn:
    place = f"{where}: field {field[:200]!r}" if field else where
    raise InvalidInput(f"{place}: {problem}")


def check_keys(value: object, where: str, field: str = "") -> None:
    if isinstance(value, _Repeated):
        refuse(where, f"{field}.{value.key}".lstrip("."), "given twice")


def check_values(value: Any, where: str, field: str = "", depth: int = 0) -> None:
    """Refuse what has no single meaning or cannot be hashed. Most values are ASCII, and are spared a call."""
    if depth > MOST_DEPTH:
        refuse(where, field[:40], f"nested deeper than {MOST_DEPTH} levels")
    if isinstance(value, dict):
        check_keys(value, where, field)
        for key, member in value.items():
            if not (type(key) is str and key.isascii()):
                check_values(key, where, field, depth)
            if not (type(member) is str and member.isascii()):
                check_values(member, where, f"{field}.{key}" if field else str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for index, member in enumerate(value):
            if not (type(member) is str and member.isascii()):
                check_values(member, where, f"{field}[{index}]", depth + 1)
    elif isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            refuse(where, field, "holds half of a surrogate pair, which is not text")
    elif isinstance(value, int | float):
        if not -(2**63) <= value < 2**64:
            refuse(where, field, "a number must be finite and fit in 64 bits")
    elif value is not None:
        refuse(where, field, f"{type(value).__name__} is not a JSON type")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the near one, or else the choices."""
    from difflib import get_close_matches

    choices = sorted(known)
    if near := get_close_matches(word[:100].strip().lower(), choices, n=1):
        return f"; did you mean {near[0]!r}?"
    return f"; known: {', '.join(choices[:20])}{', ...' * (len(choices) > 20)}" if choices else ""


def convert(value: Any, model: type[T], where: str, field: str = "") -> T:
    """Check parsed JSON against a model. `field` is the value's own place, if it has one."""
    try:
        return msgspec.convert(value, model)
    except msgspec.ValidationError as error:
        complaint = str(error)
    except RecursionError:
        refuse(where, field, f"nested deeper than {MOST_DEPTH} levels")
    located = re.search(r" - at `\$([\w.$\[\]]*)`$", complaint)
    problem = complaint[: located.start()] if located else complaint
    inner, shape = _descend(value, model, located[1] if located else "", complaint)
    field += inner
    if unknown := re.fullmatch("Object contains unknown field `(.*)`", problem, re.DOTALL):
        fields = [member.encode_name for kind in shape for member in getattr(kind, "fields", ())]
        field, problem = f"{field}.{unknown[1]}", "unknown" + suggestion(unknown[1], fields)
    elif missing := re.fullmatch("Object missing required field `(.*)`", problem):
        field, problem = f"{field}.{missing[1]}", "missing"
    elif problem.startswith("Invalid enum value "):
        choices = [choice for kind in shape for choice in getattr(kind, "values", ())]
        problem = f"{problem.removeprefix('Invalid enum value ')[:100]} is not one of {', '.join(choices)}"
    else:
        problem = problem[0].lower() + problem[1:].replace("`", "").replace(" | null", "").replace("|", "or")
        problem = re.sub(r"\b(str|int|float|bool)\b", lambda word: _JSON_WORDS[word[0]], problem)
    refuse(where, field.lstrip("."), problem)


def _descend(document: Any, model: Any, path: str, complaint: str) -> tuple[str, list[Any]]:
    """An error's path with the keys that msgspec leaves out, and the types allowed there."""
    value = document = deepcopy(document) if "[...]" in path else document
    kind: Any = msgspec.inspect.type_info(model)
    spelled = ""
    for part in re.findall(r"\[\.\.\.\]|\[\d+\]|\.[^.\[]+", path):
        kinds = _alternatives(kind)
        if part == "[...]":
            kind = next(each.value_type for each in kinds if hasattr(each, "value_type"))
            # The faulty member is the one that draws the same complaint when left alone.
            for key, member in list(value.items()):
                value.clear()
                value[key], part = member, f".{key}"
                if _complaint(document, model) == complaint:
                    break
            (value,) = value.values()
        elif part.startswith("["):
            kind = next(each.item_type for each in kinds if hasattr(each, "item_type"))
            value = value[int(part[1:-1])]
        else:
            members = (member for each in kinds for member in getattr(each, "fields", ()))
            kind = next(member.type for member in members if member.encode_name == part[1:])
            value = value[part[1:]]
        spelled += part
    return spelled, _alternatives(kind)


def _complaint(document: Any, model: Any) -> str:
    try:
        msgspec.convert(document, model)
    except msgspec.ValidationError as error:
        return str(error)
    return ""


def _alternatives(kind: Any) -> list[Any]:
    if isinstance(kind, msgspec.inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, msgspec.inspect.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return [kind]
