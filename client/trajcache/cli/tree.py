"""trajctl tree: the rollouts of a branch's family, of a state, or in a Bundle."""

import io
import os
import shutil
import sys
from itertools import islice
from pathlib import Path

import click

from trajcache import bundle as bundles
from trajcache.cli.bundle import load, max_bytes, write
from trajcache.cli.frame import Session, command, target_argument
from trajcache.client.forking import names_a_recipe
from trajcache.tree import html_page, read_tree, terminal_lines


@command()
@target_argument
@click.option("--html", metavar="FILE", help="Write one self-contained page, with output and changed files.")
@max_bytes
def tree(session: Session, target: str, html: str | None, max_bytes: int) -> None:
    """Draw a branch's whole family, all the branches that started from a state, or a Bundle file.

    A step shows whether it ran or hit, its time, and the files that it added (+), changed (~) and removed (-).
    "= BRANCH@N" marks a step that reached the same files as that one by another route.

    Examples:
      trajctl tree "$branch"
      trajctl tree base --html tree.html
      trajctl tree rollouts.json
    """
    if target == "-" or names_a_recipe(target):
        found = load(Path(target), max_bytes)
    else:
        exported = io.BytesIO()
        session.client.export(target, exported, format="bundle", tree=True, patches=bool(html))
        found = bundles.load(exported.getvalue(), max_bytes=max_bytes)
    drawn = read_tree(found)
    if html:
        write(session, html, [html_page(drawn)])
    elif session.json:
        session.answer(drawn)
    else:
        coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        lines = terminal_lines(drawn, shutil.get_terminal_size((160, 24)).columns)
        while text := "".join(f"{line}\n" for line in islice(lines, 1000)):
            session.relay("stdout", (text if coloured else click.unstyle(text)).encode())
