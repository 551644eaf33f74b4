"""The tree as one self-contained page. The data is JSON, and the script puts it on the page only as text."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

import msgspec

from trajcache.bundle.values import CUT, shortened
from trajcache.text.display import printable
from trajcache.tree.lanes import Cell, Mark, Tree, duration, short

MAX_TEXT_BYTES = 64 << 10
MAX_PATHS = 500

_SCRIPTS = ("model.js", "drawing.js", "panel.js", "controls.js")
_COLOURS = re.compile(r"\x1b(\[[0-9;:]*[mK]|\(B)")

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
<div id="ranking" hidden><select id="policy" aria-label="The reward to show and rank by"></select>
<button id="best" title="Go to the best rollout (b)"></button>
<button id="next" title="Go to the next best (n)">Next best</button></div>
<input id="search" type="search" placeholder="Find a command, file or output" aria-label="Find">
<ul id="legend"><li class="executed">executed<li class="hit">cache hit<li class="failed">failed\
<li class="join">same files as a sibling<li class="credit">step reward<li class="check">failed check</ul>
<output id="found"></output>
</header>
<main id="view" tabindex="0" aria-label="Steps. The arrow keys, Home and End move between them.">
<div id="canvas"><svg id="lines"></svg><div id="cells"></div><div id="rollouts"></div></div>
</main>
<aside id="detail" aria-live="polite"></aside>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</html>
"""


def html_page(tree: Tree) -> bytes:
    script, style = "\n".join(map(_source, _SCRIPTS)), _source("page.css")
    # No "<" is left in the data, so nothing in it can end its element.
    data = msgspec.json.encode(_data(tree)).decode().replace("<", "\\u003c")
    hashes = {"script_hash": _hash(script), "style_hash": _hash(style)}
    return _PAGE.format(script=script, style=style, data=data, **hashes).encode()


def _source(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _shown(text: str) -> str:
    return printable(shortened(text.encode(), MAX_TEXT_BYTES).decode().replace("\r\n", "\n"))


def _data(tree: Tree) -> dict[str, Any]:
    texts: dict[str, int] = {}  # Hits repeat their output, so each text is sent once.

    def text(value: str) -> int:
        return texts.setdefault(value, len(texts))

    def output(value: str) -> int:
        return text(_COLOURS.sub("", value))

    def marks(judged: list[Mark]) -> list[dict[str, Any]]:
        return [
            {
                "kind": each.kind,
                "name": _shown(each.name),
                "value": _shown(each.value),
                "output": output(each.output),
            }
            for each in judged
        ]

    def cell(step: Cell) -> dict[str, Any]:
        fields = ("command", "reason", "failure", "state", "message")
        paths = sorted(step.paths, key=lambda change: change[1] not in step.patches)[:MAX_PATHS]
        return {name: text(getattr(step, name)) for name in fields} | {
            "stdout": output(step.stdout),
            "stderr": output(step.stderr),
            "number": str(step.number),
            "how": step.how,
            "took": "" if step.duration_ns is None else duration(step.duration_ns),
            "changes": step.changes,
            "paths": [
                [how, _shown(path).replace("\n", "\\n"), text(step.patches.get(path, ""))]
                for how, path in paths
            ],
            "more": step.omitted_paths + len(step.paths) - len(paths),
            "marks": marks(step.marks),
            "joins": step.joins,
        }

    lanes = [
        {
            "name": _shown(short(lane.name)),
            "id": _shown(lane.name),
            "state": _shown(short(lane.state)),
            "start": lane.start,
            "fork": lane.fork,
            "marks": marks(lane.marks),
            "cells": [cell(step) for step in lane.cells],
        }
        for lane in tree.lanes
    ]
    shown = [_shown(each) for each in texts]
    cut = [at for at, each in enumerate(shown) if CUT.decode() in each]
    return {
        "title": _shown(tree.title),
        "summary": tree.summary(),
        "lanes": lanes,
        "texts": shown,
        "cut": cut,
    }
