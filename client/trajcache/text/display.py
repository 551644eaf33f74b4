"""Values as text for people. `trajcache.text.quantities` reads what people type."""

import re
import time

# What drives a terminal or makes text read as something else: control characters but for tabs and line ends,
# the marks that reorder or break lines, and bytes that are not UTF-8.
_UNSAFE = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNPRINTABLE = re.compile(f"[\r{_UNSAFE}]")


def _escape(found: re.Match[str]) -> str:
    character = found[0]
    if len(character) > 1:
        return character
    return f"\\x{ord(character) - 0xDC00:x}" if "\udc80" <= character <= "\udcff" else ascii(character)[1:-1]


def printable(text: str) -> str:
    """Text that can do nothing but be read. Tabs and line feeds stay."""
    return _UNPRINTABLE.sub(_escape, text)


def shown(value: object) -> str:
    """Users' text as one line that cannot drive a terminal."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    return text if text.isprintable() else re.sub(f"[\t\n\r{_UNSAFE}]", _escape, text)


def with_colours(text: str) -> str:
    """A program's output, which may colour its text and redraw its own line, and no more."""
    return re.sub(f"\x1b\\[[0-9;]*[mK]|(?!\x08)[{_UNSAFE}]", _escape, text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def time_text(time_ns: int) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_ns // 10**9))
    except (OverflowError, OSError):
        return str(time_ns)
