"""Finds credentials and entropy in text and masks them.

A value that is known to be secret is masked wherever it appears, also when encoded. Values become known from
the names that they are given, so everything is shown to `learn` before anything is shown to `mask`.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from sys import intern
from typing import Any
from urllib.parse import quote, quote_plus

from trajcache.actions import Action
from trajcache.bundle.hashed_secrets import HashedSecrets
from trajcache.bundle.literals import Literals
from trajcache.bundle.model import REDACTED
from trajcache.bundle.values import exact_float, from_bytes, levels, to_bytes
from trajcache.bundle.wrapping import unwrapped

_MARKER = REDACTED.encode()
# What stored output holds in place of a secret. Masking it again gets the gap declared.
_STORED_MASK = b"[secret]"

_WORDS = r"passw(or)?d|passphrase|secret|credential|authorization|cookie|(api|access|private)[_-]?key"
_SECRET_MEMBER = re.compile(rf"{_WORDS}|(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)(?<!stop.)token$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"{_WORDS}|token(?!s|i)|key$|(^|_)(key|pass|pw|auth|pat|dsn)(_|$)|_pwd$", re.I)
_POINTER_NAME = re.compile(r"[_-](file|path|dir|sock|helper)$", re.IGNORECASE)
_PUBLIC_NAME = re.compile(r"commit|sha|hash|digest|version|rev|tag|branch|name|model|path|id$", re.IGNORECASE)
_SWITCH = re.compile(rb"true|false|none|null|auto|.{0,3}", re.IGNORECASE | re.DOTALL)
_RANDOM = re.compile(rb"(?=.*[0-9])(?=.*[A-Za-z])[\w+=-][\w+/=-]{15,}")
_WORDLIKE = re.compile(rb"[a-z_.-]+|[A-Z_]+|.{0,7}", re.DOTALL)

# A longer value is masked only where it has its label. A search for one that repeats itself is quadratic.
_LONGEST_GUESS = 8192

_OPTION = re.compile(rb"--(?:password|token|api-key|access-token|auth-token|client-secret)")
_NAME_ENDS = "KEY TOKEN SECRET PASSWORD PASSWD _PASS _PWD CREDENTIALS -token password api-key".split()  # noqa: SIM905
_AFTER_NAME = b"|".join(b"(?<=%s=)" % end.encode() for end in _NAME_ENDS)

_VALUE = rb"""[^\s\0"'`$<>{}\[\]()\\;&|,=][^\s\0"'`<>()\\;&|]{3,}+"""

# Each pattern starts with fixed text, which `re` finds far faster than one of several choices.
_ASSIGNED = [
    # What goes on like code is passed over whole, so that no byte is looked at twice.
    re.compile(rb"""=(?:%s)["']?(?:(%s)(?<!,)(?![^\s\0"'`<\\;&|])|%s)""" % (_AFTER_NAME, _VALUE, _VALUE)),
    re.compile(
        rb"""%s[ \n\0]["']?([^\s\0"'`$<\[;&|-][^\s\0"'`;&|0-9]*[0-9][^\s\0"'`;&|]*)""" % _OPTION.pattern
    ),
    re.compile(rb"://[^\s/:@]{0,200}:([^\s/@$\[]{3,400})@"),
    re.compile(rb"Bearer ((?=[\w.~+/=-]{0,400}\d)[\w.~+/=-]{12,})"),
    re.compile(rb"uthorization: (?:Basic|[Tt]oken) ([\w+/=-]{8,})"),
]
_SHAPED = [
    re.compile(pattern)
    for pattern in (
        rb"(?s)-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z0-9 ]{0,50}-----|\Z)",
        rb"AKIA[0-9A-Z]{16}",
        rb"AIza[\w-]{35}",
        rb"gh[pousr]_[A-Za-z0-9]{30,}",
        rb"github_pat_\w{40,}",
        rb"glpat-[\w-]{20,}",
        rb"sk-(?<![A-Za-z0-9]sk-)(?=[\w-]{0,200}\d)[\w-]{20,}",
        rb"hf_[A-Za-z0-9]{30,}",
        rb"xox[abeprs]-[\w-]{20,}",
        rb"eyJ(?<![\w-]eyJ)[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
    )
]
# As JSON, YAML, INI files, headers and queries have them, in text that is put in lower case. Code does too, so
# the value must look random, and be neither a path nor followed by a bracket.
_LABELLED = [
    re.compile(rb"""%s\\?["']? {0,40}[:=] {0,40}\\?["']?([\w+-][\w+/.~=-]{11,})([(\[]?)""" % label)
    for label in (
        rb"key(?:(?<=apikey)|(?<=api.key)|(?<=access.key)|(?<=secret.key)|(?<=private.key))",
        b"token",
        b"secret",
        b"password",
    )
]
_UNBROKEN = re.compile(rb"[a-z0-9+/]{12,}")
# For short text one search beats many.
_SHORT = 96
_MOST_CLEAN = 10_000
_ANY_START = re.compile(rb"[=:]|--|Bearer |AKIA|AIza|gh[pousr]_|_pat_|glpat|sk-|hf_|xox|eyJ")


@lru_cache(4096)
def _names_secret(key: str) -> bool:
    return bool(_SECRET_MEMBER.search(key)) and not _POINTER_NAME.search(key)


@lru_cache(4096)
def is_credential(variable: bytes, value: bytes) -> bool:
    """Whether an environment variable holds one: by its name, or because its value looks random."""
    name = variable.decode("latin-1")
    if _POINTER_NAME.search(name):
        return False
    if _SECRET_VARIABLE.search(name):
        return True
    return bool(_RANDOM.fullmatch(value)) and not _PUBLIC_NAME.search(name)


def _given_away(text: bytes) -> Iterator[tuple[int, int]]:
    """The places of values whose labels say that they are credentials."""
    for pattern in _ASSIGNED:
        if pattern.search(text):
            yield from (found.span(1) for found in pattern.finditer(text) if found[1])
    lower = text.lower()
    for pattern in _LABELLED:
        for found in pattern.finditer(lower) if pattern.search(lower) else ():
            if not found[2] and any(re.search(rb"\d", run) for run in _UNBROKEN.findall(found[1])):
                yield found.span(1)


def _spellings(secret: bytes) -> Iterator[bytes]:
    yield secret
    if len(secret) < 8:
        return
    text = secret.decode(errors="replace")
    in_json = (json.dumps(text, ensure_ascii=escapes)[1:-1] for escapes in (True, False))
    in_urls = quote(secret), quote(secret, safe=""), quote_plus(secret)
    yield from map(str.encode, (secret.hex(), secret.hex().upper(), *in_urls, *in_json))
    for shift in range(3):
        # Only these characters are the same whatever stands before and after the secret.
        steady = slice((0, 2, 3)[shift], (shift + len(secret)) * 4 // 3)
        yield base64.b64encode(bytes(shift) + secret)[steady]
        yield base64.urlsafe_b64encode(bytes(shift) + secret)[steady]
    if b"\n" in secret:
        yield from (line for line in secret.splitlines() if len(line) >= 16)


class Scrubber:
    """`masked` counts the places masked so far, so a caller can tell whether a value was touched.

    `hashed` collects the secrets that actions name. They are looked for only while `seeking` is set, which is
    of use once all of them are known.
    """

    def __init__(
        self, patterns: Iterable[re.Pattern[bytes]] = (), hashed: HashedSecrets | None = None
    ) -> None:
        self._literals = Literals()
        self._extra = list(patterns)
        self._known: set[bytes] = set()
        # Short texts that need no masking. Keys and words such as `assistant` come again and again.
        self._clean: set[str] = set()
        self.hashed = hashed
        self.seeking = False
        self.masked = 0

    def learn_action(self, action: Action) -> None:
        self.learn_environment({name: value for name, value in action.env.items() if value})
        for hashed in action.secrets.values():
            self.add(_STORED_MASK)
            if self.hashed is not None:
                self.hashed.expect(hashed)
        self.learn_text(b"\n".join((*action.argv, action.stdin, action.cwd)))
        if action.args:
            self.learn(action.args)

    def add(self, secret: bytes) -> None:
        if secret and secret not in self._known:
            self._known.add(secret)
            self._clean.clear()
            for spelling in set(_spellings(secret)):
                self._literals.add(spelling)

    def add_entropy(self, seeded: bytes) -> None:
        """A region's bytes. Programs print a machine id or a UUID with and without dashes, in either case."""
        self._clean.clear()
        spellings = [seeded, base64.b64encode(seeded)[:76].rstrip(b"=")]
        if re.fullmatch(rb"[0-9a-f]{32}", digits := seeded.strip().replace(b"-", b"")):
            dashed = b"-".join(digits[a:b] for a, b in ((0, 8), (8, 12), (12, 16), (16, 20), (20, 32)))
            spellings[:1] = [digits, dashed, digits.upper(), dashed.upper()]
        else:
            spellings += [seeded.strip()] * (len(seeded.strip()) >= 8)
            spellings += [seeded.hex().encode(), seeded[:16].hex().encode(), seeded[:16].hex(" ").encode()]
        for spelling in spellings:
            if len(spelling) >= 4:
                self._literals.add(spelling)

    def learn_environment(self, env: Mapping[bytes, bytes]) -> None:
        for name, value in env.items():
            if not is_credential(name, value):
                self.learn_text(value)
            elif not _SWITCH.fullmatch(value):
                self.add(value.strip())

    def learn_text(self, text: bytes) -> None:
        """Remember what `TOKEN=...` and the like give away, unless it could be an ordinary word."""
        if len(text) > _SHORT or _ANY_START.search(text):
            for start, end in _given_away(text):
                self._guess(text[start:end])
        if self.seeking and self.hashed:
            for secret in self.hashed.find(text):
                self.add(secret)

    def learn(self, value: Any) -> None:
        for level in levels(value):
            for text in {item for item in level if isinstance(item, str)}:
                self.learn_text(text.encode())
            for item in level:
                if isinstance(item, dict):
                    if data := len(item) == 1 and to_bytes(item):
                        self.learn_text(data)
                    for key, inner in item.items():
                        if isinstance(inner, str) and _names_secret(key):
                            self._guess(inner.encode())

    def _guess(self, value: bytes) -> None:
        if len(value) <= _LONGEST_GUESS and not _WORDLIKE.fullmatch(value) and value != _MARKER:
            self.add(value)

    def mask_bytes(self, text: bytes) -> bytes:
        spans = list(self._literals.spans(text)) if self._literals else []
        if self._literals and (joined := unwrapped(text)):
            spans += joined.places(list(self._literals.spans(joined.text)))
        if len(text) > _SHORT or _ANY_START.search(text):
            spans += _given_away(text)
            for pattern in _SHAPED:
                if pattern.search(text):
                    spans += [found.span() for found in pattern.finditer(text)]
        for pattern in self._extra:
            spans += [found.span() for found in pattern.finditer(text) if found[0]]
        if not spans:
            return text
        self.masked += len(spans)
        kept, end = [], -1
        for start, stop in sorted(spans):
            if start > end:
                kept.append(text[max(end, 0) : start])
            end = max(end, stop)
        return _MARKER.join([*kept, text[end:]])

    def mask_text(self, text: str) -> str:
        if text in self._clean:
            return text
        data = text.encode()
        if (masked := self.mask_bytes(data)) is not data:
            return masked.decode(errors="replace")
        if len(text) <= _SHORT:
            if len(self._clean) >= _MOST_CLEAN:
                self._clean.clear()  # or texts that came once would keep out those that recur
            self._clean.add(text)
        return text

    def portable(self, data: bytes) -> Any:
        """Bytes, masked and as JSON."""
        return from_bytes(self.mask_bytes(data))

    def mask_argv(self, argv: Sequence[bytes]) -> list[Any]:
        return [
            self.withheld() if at and _OPTION.fullmatch(argv[at - 1]) else self.portable(argument)
            for at, argument in enumerate(argv)
        ]

    def mask(self, value: Any) -> Any:
        """A copy of a JSON value with its keys and strings masked."""
        if isinstance(value, str):
            return self.mask_text(value)
        if isinstance(value, list | tuple):
            return [self.mask(item) for item in value]
        if isinstance(value, float):
            return exact_float(value)
        if not isinstance(value, dict):
            return value
        if (data := to_bytes(value)) is not None:
            clean = self.mask_bytes(data)
            return dict(value) if clean == data else from_bytes(clean)
        masked: dict[str, Any] = {}
        for key, item in sorted(value.items()):
            name = intern(self.mask_text(key))
            if name in masked:
                name += f" {len(masked)}"
            masked[name] = (
                self.withheld() if item and type(item) is str and _names_secret(key) else self.mask(item)
            )
        return masked

    def withheld(self) -> str:
        self.masked += 1
        return REDACTED
