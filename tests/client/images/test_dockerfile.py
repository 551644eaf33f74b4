import random

import pytest

from trajcache.images.dockerfile import Dockerfile

# Each @@ is where a registry belongs.
FILES = [
    "FROM @@golang:1.22",
    "\ufefffrom --platform=$BUILDPLATFORM @@someone/tool@sha256:00 as First\r\nFROM first\r\nFROM scratch\r\n",
    "FROM ghcr.io/a/b\nFROM localhost/a\nFROM host:5000/a\nFROM @@node:20.1 AS node\nFROM node\n",
    'ARG V=3 BASE="python:${V}"\nARG FAR=quay.io/a\nFROM @@$BASE\nFROM ${FAR}\nFROM @@${NONE:-debian}\n',
    "FROM @@a:$UNKNOWN AS base-amd64\nFROM base-${TARGETARCH}\n",
    "FROM \\\n# FROM comment\n\n  @@debian \\  \n  AS b\nRUN echo \\\nFROM not an instruction\n",
    "# escape=`\nFROM @@a\nRUN echo \\\nFROM @@b\nRUN echo `\nFROM c\n",
    "FROM @@a AS one\nCOPY --chown=1 --from=@@busybox:1 /a /b\nCOPY --from=one a b\nCOPY --from=0 a b\n",
    "FROM @@a\nRUN --mount=type=bind,from=@@golang,target=/go tool --from=argument\n",
    "FROM @@a\nRUN python3 <<'A' <<-B\nfrom os import path\nA\nFROM b\n\tB\nFROM @@c\n",
]


@pytest.mark.parametrize("marked", FILES)
def test_short_names_of_images_get_a_registry_and_nothing_else_changes(marked):
    qualified = Dockerfile(marked.replace("@@", "")).qualified(lambda _: "docker.io")
    assert qualified == marked.replace("@@", "docker.io/")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("FROM a\n\nRUN cat > /a <<EOF\nEOF\n", 3),
        ('COPY \\\n <<-"END" /a\nEND', 1),
        ("RUN echo '<<EOF' \"a <<B c\" $((1 <<2)) && cat <<<word\n# RUN <<EOF\nENV A <<B\n", None),
    ],
)
def test_here_documents_are_found(text, line):
    assert Dockerfile(text).here_document_line == line


def test_any_text_is_kept_whole():
    draw = random.Random(1)
    words = [
        "FROM",
        "ARG",
        "COPY",
        "RUN",
        " ",
        " ",
        "\n",
        "\\",
        "#",
        '"',
        "'",
        "<<E",
        "E",
        "--from=",
        "$",
        "a",
    ]
    for _ in range(3000):
        text = "".join(draw.choices(words, k=draw.randrange(25)))
        assert Dockerfile(text).qualified(lambda _: "\0").replace("\0/", "") == text
