"""The two kinds of step that change a state without running a program: `copy` and `set`.

Each travels as an action of a reserved tool, so it is named, reused and logged like any other step.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from trajcache.actions import Action
from trajcache.names import StateId
from trajcache.text.documents import convert, refuse

COPY_TOOL, SET_TOOL = "@copy", "@set"
EDIT_TOOLS = (COPY_TOOL, SET_TOOL)
Text = Annotated[str, Meta(min_length=1)]


class Copy(Struct, forbid_unknown_fields=True):
    """`source` is the whole id of a state. All that it shows is copied, or only the `file` in it."""

    source: str = field(name="from")
    to: Text
    file: str = ""


class Settings(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """How later steps run. A variable whose value is null is removed."""

    env: dict[str, str | None] = {}
    cwd: Text | None = None
    user: str | Annotated[int, Meta(ge=0)] | None = None


def edit_of(action: Action) -> Copy | Settings:
    """Raises InvalidInput unless the action is a sound call of one of `EDIT_TOOLS`."""
    where = f"tool {action.tool!r}"
    if action != Action(action.tool, action.args):
        refuse(where, "", "runs no program, so it takes nothing but args")
    if action.tool == SET_TOOL:
        settings = convert(action.args, Settings, where)
        check_settings(settings, where, "args")
        return settings
    copy = convert(action.args, Copy, where)
    # A tag or a branch can move, and the same name would then stand for other files.
    if not StateId.spelling.fullmatch(copy.source):
        refuse(where, "args.from", "must be a whole state id")
    if "\0" in copy.to:
        refuse(where, "args.to", "holds a NUL character")
    return copy


def check_settings(settings: Settings, where: str, place: str) -> None:
    if settings == Settings():
        refuse(where, place, "sets nothing; give env, cwd or user")
    for name in settings.env:
        check_variable_name(name, where, f"{place}.env")
    values = "".join(filter(None, settings.env.values()))
    for name, text in (("env", values), ("cwd", settings.cwd), ("user", settings.user)):
        if "\0" in str(text):
            refuse(where, f"{place}.{name}", "holds a NUL character")


def check_variable_name(name: str, where: str, place: str) -> None:
    if not name or "=" in name or "\0" in name:
        # What follows "=" may be a secret's value.
        shown = name.partition("=")[0][:60] + "=..." * ("=" in name)
        refuse(where, place, f"{shown!r} cannot be the name of a variable")
