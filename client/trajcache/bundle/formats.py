"""A Bundle as a file in each of the export formats."""

from collections.abc import Iterable, Iterator

from trajcache.bundle.atif_out import atif_documents, to_atif
from trajcache.bundle.chat import chat_lines, to_chat
from trajcache.bundle.episode import require_training_right, to_episode
from trajcache.bundle.left_out import LeftOut
from trajcache.bundle.model import Bundle
from trajcache.bundle.values import encode_as_given
from trajcache.bundle.writing import chunks
from trajcache.errors import InvalidInput

FORMATS = ("bundle", "episode", "atif", "chat")
LINE_FORMATS = ("atif", "chat")


def convert(
    bundle: Bundle,
    format: str,
    *,
    reconstruct_views: bool = False,
    rollout: str | None = None,
    left_out: LeftOut | None = None,
) -> Iterator[bytes]:
    """The file in pieces. A refusal is raised by this call. After the last piece, `left_out` is complete."""
    match format:
        case "bundle":
            return chunks(bundle)
        case "episode":
            return chunks(to_episode(bundle, reconstruct_views=reconstruct_views, left_out=left_out))
        case "atif":
            return _json_lines([to_atif(bundle, rollout, left_out=left_out)])
        case "chat":
            return _json_lines(to_chat(bundle, reconstruct_views=reconstruct_views, left_out=left_out))
    raise InvalidInput(f"{format!r} is not a format; choose from {', '.join(FORMATS)}")


def convert_each(
    bundles: Iterable[Bundle], format: str, *, reconstruct_views: bool, left_out: LeftOut
) -> Iterator[bytes]:
    """The rollouts of many Bundles as one file of lines, with only one Bundle in memory at a time."""
    is_empty = True
    for bundle in bundles:
        if format == "chat":
            require_training_right(bundle)
            lines = chat_lines(bundle, reconstruct_views, left_out)
        else:
            lines = atif_documents(bundle, left_out)
        for piece in _json_lines(lines):
            is_empty = False
            yield piece
    if is_empty:
        raise left_out.refusal()


def _json_lines(documents: Iterable[object]) -> Iterator[bytes]:
    return (encode_as_given(document) + b"\n" for document in documents)
