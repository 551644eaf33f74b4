"""trajctl completion."""

import sys

import click
from click.shell_completion import get_completion_class

from trajcache.cli.frame import Session, command, trajctl


@command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(session: Session, shell: str) -> None:
    """Print the script that completes commands, options, tags and branches.

    Examples:
      eval "$(trajctl completion bash)"
      trajctl completion fish > ~/.config/fish/completions/trajctl.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    script = completer(trajctl, {}, "trajctl", "_TRAJCTL_COMPLETE").source()
    if session.json:
        session.answer({"script": script})
    else:
        sys.stdout.write(script + "\n")
