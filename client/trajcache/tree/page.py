"""The tree as one self-contained page. The data is JSON, and the script puts it on the page only as text."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import msgspec

from trajcache.bundle.values import shortened
from trajcache.text.display import printable
from trajcache.tree.lanes import Cell, Mark, Tree, duration, short

MAX_TEXT_BYTES = 64 << 10
MAX_PATHS = 500

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src {script_hash}; \
style-src {style_hash}; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Rollout tree</title>
<style>{style}</style>
<header>
<div><h1>Rollout tree <span id="title"></span></h1><p id="summary"></p></div>
<ul id="legend"><li class="executed">executed<li class="hit">cache hit<li class="failed">failed\
<li class="join">same files as a sibling</ul>
<input id="search" type="search" placeholder="Find a command, file or output" aria-label="Find">
<output id="found"></output>
</header>
<main id="view" tabindex="0" aria-label="Steps. The arrow keys move between them.">
<div id="canvas"><svg id="lines"></svg><div id="cells"></div></div>
</main>
<aside id="detail" aria-live="polite"></aside>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</html>
"""


def html_page(tree: Tree) -> bytes:
    script, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.js", "page.css"))
    # No "<" is left in the data, so nothing in it can end its element.
    data = msgspec.json.encode(_data(tree)).decode().replace("<", "\\u003c")
    hashes = {"script_hash": _hash(script), "style_hash": _hash(style)}
    return _PAGE.format(script=script, style=style, data=data, **hashes).encode()


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _shown(text: str) -> str:
    return printable(shortened(text.encode(), MAX_TEXT_BYTES).decode().replace("\r\n", "\n"))


def _marks(marks: list[Mark]) -> list[list[str]]:
    return [[mark.kind, _shown(mark.name), _shown(mark.value)] for mark in marks]


def _data(tree: Tree) -> dict[str, Any]:
    texts: dict[str, int] = {}  # Hits repeat their output, so each text is sent once.

    def cell(step: Cell) -> dict[str, Any]:
        fields = ("command", "reason", "failure", "state", "message", "stdout", "stderr")
        return {name: texts.setdefault(getattr(step, name), len(texts)) for name in fields} | {
            "number": str(step.number),
            "how": step.how,
            "took": "" if step.duration_ns is None else duration(step.duration_ns),
            "changes": step.changes,
            "paths": [[how, _shown(path).replace("\n", "\\n")] for how, path in step.paths[:MAX_PATHS]],
            "more": step.omitted_paths + len(step.paths[MAX_PATHS:]),
            "marks": _marks(step.marks),
            "joins": step.joins,
        }

    lanes = [
        {
            "name": _shown(short(lane.name)),
            "id": _shown(lane.name),
            "state": _shown(short(lane.state)),
            "start": lane.start,
            "fork": lane.fork,
            "marks": _marks(lane.marks),
            "cells": [cell(step) for step in lane.cells],
        }
        for lane in tree.lanes
    ]
    shown = [_shown(text) for text in texts]
    return {"title": _shown(tree.title), "summary": tree.summary(), "lanes": lanes, "texts": shown}
