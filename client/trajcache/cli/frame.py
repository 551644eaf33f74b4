"""Finds and runs a command, and turns every failure into one line and an exit status."""

import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from trajcache import __version__
from trajcache.cli.commands import COMMANDS
from trajcache.cli.session import Session as Session
from trajcache.errors import NotFound, TrajCacheError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_FAILED = 2
_ENTRIES = {name: entry for section in COMMANDS.values() for name, entry in section.items()}


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value == "":
        # An unset variable in a script must not choose the default daemon.
        raise click.UsageError(f"--{option.name} is empty")
    if value:
        setattr(context.ensure_object(Session), str(option.name), value)


def _ask_for_annotations(context: click.Context, option: click.Parameter, path: str | None) -> None:
    if path:
        os.environ["TRAJCACHE_ANNOTATIONS"] = path


def _shared(name: str, help: str, callback: Callable[..., None] = _remember, **details: Any) -> click.Option:
    return click.Option([name], callback=callback, expose_value=False, help=help, **details)


_SHARED = [
    _shared("--json", "Print the answer as JSON.", is_flag=True),
    _shared("--store", "Use your own daemon on this store.", metavar="DIR", type=click.Path()),
    _shared("--address", "Use the daemon at unix:PATH or HOST:PORT.", metavar="ADDRESS"),
    _shared(
        "--annotations",
        "The tools that the daemon must have.",
        _ask_for_annotations,
        metavar="FILE",
        type=click.Path(),
    ),
]


class Command(click.Command):
    """Adds the shared options, and shows the end of the docstring, from "Examples:", as it is written."""

    def __init__(self, *args: Any, failure_status: int = _FAILED, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        own = {param.name for param in self.params}
        self.params += [option for option in _SHARED if option.name not in own]
        self.failure_status = failure_status
        summary, _, self.examples = (self.help or "").partition("Examples:")
        self.help = summary.rstrip()
        if self.callback:
            self.callback = click.make_pass_decorator(Session, ensure=True)(self.callback)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        session = ctx.ensure_object(Session)
        session.failure_status, session.command = self.failure_status, ctx.command_path
        if not ctx.resilient_parsing and any(each.name == "argv" for each in self.params):
            self._check_argv(ctx, args)
        return super().parse_args(ctx, args)

    def _check_argv(self, ctx: click.Context, words: list[str]) -> None:
        """Before any option takes effect, since -h ends the run."""
        try:
            argv = self.make_parser(ctx).parse_args(list(words))[0].get("argv")
        except click.NoSuchOption as error:
            if "--" not in words and not error.possibilities:
                ctx.fail(
                    f"{error.format_message().rstrip('.')}; if it is the command's, put -- before the command"
                )
            raise
        # In `exec TARGET ls -v`, taking -v for our own would silently change the command.
        if isinstance(argv, tuple) and argv and tuple(words[-len(argv) :]) != argv:
            ctx.fail("put -- between the options and the command")

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from textwrap import dedent, indent

        if self.examples:
            formatter.write(f"\nExamples:\n{indent(dedent(self.examples).strip(), '  ')}\n")


class Group(Command, click.Group):
    command_class = Command
    group_class = type


def command(name: str | None = None, **settings: Any) -> Callable[[Callable[..., Any]], Command]:
    return click.command(name, Command, **settings)


def group(name: str | None = None, **settings: Any) -> Callable[[Callable[..., Any]], Group]:
    return click.command(name, Group, **settings)


class _Root(Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _ENTRIES:
            if ctx.resilient_parsing or cmd_name.startswith("-"):
                return None
            from trajcache.text.documents import suggestion

            ctx.fail(f"unknown command {cmd_name[:60]!r}{suggestion(cmd_name, _ENTRIES)}")
        module = import_module(f"trajcache.cli.{_ENTRIES[cmd_name][0]}")
        found: click.Command = getattr(module, f"{cmd_name}_", None) or getattr(module, cmd_name)
        return found

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, section in COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(11), summary) for name, (_, summary) in section.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        from click.shell_completion import CompletionItem

        names = [name for name in _ENTRIES if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=_ENTRIES[name][1]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)


@click.command(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="trajctl %(version)s")
def trajctl(session: Session) -> None:
    """Name, reuse, branch and mount the sandbox states of agent rollouts.

    A TARGET is a state id, a content name, a provenance name, a tag, a branch, BRANCH@STEP, or a unique prefix
    of a name. Your own daemon starts on first use.

    Examples:
      trajctl import ./repo --tag base
      branch=$(trajctl branch base)
      trajctl exec "$branch" -- make test
      trajctl diff base "$branch"
    """


def complete_target(context: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """Tags and branches, if a daemon is running."""
    session = context.ensure_object(Session)
    with suppress(TrajCacheError):
        if session.connection.endpoint.find():
            names = [*session.client.tags(), *(info.id for info in session.client.branches())]
            return [name for name in names if name.startswith(incomplete)]
    return []


target_argument = click.argument("target", shell_complete=complete_target)


def duration_option(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    from trajcache.text.quantities import parse_duration

    return parse_duration(text)


def with_way_out(message: str, words: Iterable[str]) -> str:
    """The daemon's word on a target that it does not know, and what the user may have meant by it."""
    word = next((word for word in words if message.endswith(f" is called {word!r}")), None)
    if word is None:
        return message
    if os.path.isdir(word):
        return f"{message}; `trajctl import` makes a target of that folder"
    if os.path.isfile(word):
        spelled = word if word.startswith((".", "/")) else f"./{word}"
        return f"{message}; if that file is a recipe, `trajctl realize {spelled}` prints its state"
    return f"{message}; `trajctl tag` and `trajctl branches` list those that there are"


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def run(arguments: list[str]) -> int:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    session = Session()
    signal.signal(signal.SIGTERM, _terminate)
    try:
        status = _outcome(session, arguments)
        sys.stderr.flush()
        return status
    except (KeyboardInterrupt, click.Abort):
        cause = signal.SIGINT
    except _Terminated:
        cause = signal.SIGTERM
    except BrokenPipeError:
        cause = signal.SIGPIPE
    # Dying of the signal, and not exiting, is what stops a shell loop.
    signal.signal(cause, signal.SIG_DFL)
    os.kill(os.getpid(), cause)
    return 128 + cause


def _outcome(session: Session, arguments: list[str]) -> int:
    try:
        try:
            if "_TRAJCTL_COMPLETE" in os.environ:
                trajctl.main(arguments, "trajctl")
            with trajctl.make_context("trajctl", arguments, obj=session) as context:
                return int(trajctl.invoke(context) or 0)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except SystemExit as exit:
        return int(exit.code or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _FAILED
    except click.UsageError as error:
        message = f"{' '.join(error.format_message().split()).rstrip('.')} (see '{session.command} --help')"
    except click.ClickException as error:
        message = error.format_message()
    except NotFound as error:
        message = with_way_out(str(error), arguments)
    except TrajCacheError as error:
        message = str(error)
    except (BrokenPipeError, click.Abort):
        raise
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        message = f"{place}{error.strerror or error}"
    except UnicodeError:
        message = "only paths, arguments and variables may hold bytes that are not UTF-8"
    except Exception:
        import traceback

        # A fault of ours. Python's own status of 1 would pass for a miss, or for a command's exit code.
        traceback.print_exc()
        message = "this is a fault in trajctl; please report it"
    session.note(f"trajctl: {message}")
    return session.failure_status
