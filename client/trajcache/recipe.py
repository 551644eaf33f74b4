"""A recipe: a JSON file that names a base and the steps to run on it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, Self

from msgspec import Meta, Struct, field, to_builtins

from trajcache.actions import EXEC_TOOL, Action, Limits, Reuse
from trajcache.edits import COPY_TOOL, SET_TOOL, Settings, Text, check_settings, check_variable_name
from trajcache.errors import InvalidInput
from trajcache.text.documents import check_keys, check_values, convert, load, refuse

if TYPE_CHECKING:
    from trajcache.tools import Toolbox

Times = Literal["keep", "ignore"]
MOST_STEPS = 100_000
_Count = Annotated[int, Meta(gt=0, le=2**63 - 1)]
_MAYBE_A_PATH = re.compile(r"/|\.(tar(\.\w+)?|tgz)$")
_SHELL_STEP = '{"tool": "sh", "args": {"command": "make test"}}'
_ENTROPY_POLICY = re.compile("machine-id|uuid|remove|random:[1-9][0-9]*")


EDIT_FIELDS = ("copy", "set")
FIELDS_BESIDE_AN_EDIT = ("reuse", "description")


class CopyFile(Struct, forbid_unknown_fields=True):
    """A file, or a folder's contents, from beside the recipe to a path in the state."""

    source: Text = field(name="from")
    to: Text


class StepFile(Struct, forbid_unknown_fields=True):
    """One step: a tool with its args, an argv, files to copy, or settings for the later steps."""

    tool: Text | None = None
    args: dict[str, Any] = {}
    argv: Annotated[list[str], Meta(min_length=1)] | None = None
    cwd: str = ""
    env: dict[str, str | None] = {}
    stdin: str = ""
    user: str | Annotated[int, Meta(ge=0)] = ""
    network: bool = False
    merge_stderr: bool = False
    session: str = ""
    timeout: Annotated[float, Meta(gt=0, description="Seconds.")] | None = None
    memory_bytes: _Count | None = None
    processes: _Count | None = None
    cpus: Annotated[float, Meta(gt=0, description="Cores.")] | None = None
    written_bytes: _Count | None = None
    output_bytes: _Count | None = None
    reuse: Reuse | None = None
    secrets: list[str] = []
    copy: CopyFile | None = None
    set: Settings | None = None
    description: str = ""


class RecipeFile(Struct, forbid_unknown_fields=True):
    """A base and the steps to run on it."""

    steps: Annotated[list[StepFile], Meta(max_length=MOST_STEPS)]
    base: Text | None = None
    rootfs: bool = False
    times: Times = "keep"
    entropy: dict[str, str] = {}
    reuse: Reuse | None = None
    keep_processes: bool = False
    description: str = ""
    schema: str = field(default="", name="$schema")


class RecipeStep(Struct, frozen=True):
    """`secrets` names the variables whose values the caller supplies. `copied` is the source of a `copy`."""

    action: Action
    reuse: Reuse | None = None
    secrets: tuple[str, ...] = ()
    copied: Path | None = None


class Recipe(Struct, frozen=True):
    """`base` is empty in a recipe that continues another. `base_path` is set when it is a file or folder."""

    base: str
    steps: list[RecipeStep]
    base_path: Path | None = None
    rootfs: bool = False
    times: Times = "keep"
    entropy: dict[str, str] = {}
    reuse: Reuse | None = None
    source: str = "recipe"
    keep_processes: bool = False

    @classmethod
    def load(cls, path: Path) -> Self:
        if os.path.isdir(path):
            refuse(str(path), "", "a folder, not a recipe file; `trajctl import` makes a target of a folder")
        if not os.path.lexists(path):
            refuse(str(path), "", "No such file or directory; a recipe is a JSON file of a base and steps")
        return cls.parse(load(path), path.parent, str(path))

    @classmethod
    def parse(cls, data: Mapping[str, Any], folder: Path, source: str) -> Self:
        """Raises InvalidInput, naming `source`, the step (counted from 1) and the field."""
        if not isinstance(data, Mapping):
            refuse(source, "", 'a recipe is an object, such as {"base": "./repo", "steps": []}')
        check_keys(data, source)
        entries = data.get("steps")
        listed = isinstance(entries, list | tuple)
        heading = {**data, "steps": []} if listed else dict(data)
        check_values(heading, source)
        written = convert(heading, RecipeFile, source)
        if len(data["steps"]) > MOST_STEPS:
            refuse(source, "steps", f"more than the limit of {MOST_STEPS:,}")
        if written.keep_processes and written.reuse in ("safe", "confirmed"):
            refuse(
                source, "reuse", "no two checkpoints agree, so keep_processes goes with `first` or `never`"
            )
        for path, policy in written.entropy.items():
            if not _ENTROPY_POLICY.fullmatch(policy):
                choices = "machine-id, random:<bytes>, uuid, remove"
                refuse(source, f"entropy.{path}", f"{policy[:60]!r} is not one of {choices}")
        steps = [
            _step(entry, folder, f"{source}: step {number}") for number, entry in enumerate(data["steps"], 1)
        ]
        base = written.base or ""
        base_path = _base_path(base, folder, source)
        if base_path is None and not base.startswith("docker://"):
            # With no base, `times` may be a sibling's copy of its parent's.
            resets_times = base and written.times == "ignore"
            for option, given in (
                ("rootfs", written.rootfs),
                ("entropy", written.entropy),
                ("times", resets_times),
            ):
                if given:
                    refuse(source, option, "applies only to a base that is imported, such as ./repo")
        return cls(
            base,
            steps,
            base_path,
            written.rootfs,
            written.times,
            written.entropy,
            written.reuse,
            source,
            written.keep_processes,
        )

    def require_base(self) -> str:
        if not self.base:
            refuse(self.source, "base", "missing; only a recipe that continues another may leave it out")
        return self.base

    def check(self, toolbox: "Toolbox") -> None:
        """Refuse unknown tools and bad arguments before anything runs."""
        for number, step in enumerate(self.steps, 1):
            try:
                if step.copied is None:
                    toolbox.resolve(step.action)
            except InvalidInput as error:
                refuse(f"{self.source}: step {number}", "", str(error))


def _base_path(base: str, folder: Path, source: str) -> Path | None:
    """A bare word is always a name, so a folder that happens to share a tag's name cannot replace it."""
    surely_a_path = base.startswith((".", "/", "~"))
    if "://" in base or not (surely_a_path or _MAYBE_A_PATH.search(base)):
        return None
    path = _beside(folder, base)
    if os.path.exists(path):
        return path
    if surely_a_path:
        _refuse_missing(path, source, "base")
    return None


def _beside(folder: Path, written: str) -> Path:
    return (folder / (written if "\0" in written else os.path.expanduser(written))).absolute()


def _refuse_missing(path: Path, where: str, place: str) -> NoReturn:
    refuse(where, place, f"{str(path)[:300]!r} does not exist; paths start from the recipe's folder")


def _check_variables(step: StepFile, where: str) -> None:
    for name, variables in (("env", step.env), ("secrets", step.secrets)):
        for variable in variables:
            check_variable_name(variable, where, name)
    for variable in step.secrets:
        if variable in step.env:
            refuse(where, "secrets", f"{variable!r} is also in env")
    if "\0" in "".join(filter(None, step.env.values())):
        refuse(where, "env", "holds a NUL character")


def _refuse_usual_mistakes(entry: Any, where: str) -> None:
    if not isinstance(entry, dict):
        refuse(where, "", f"a step is an object, such as {_SHELL_STEP}")
    for name in ("command", "cmd", "run"):
        if name in entry:
            refuse(where, name, f"unknown; a command line is written {_SHELL_STEP}")
    if isinstance(entry.get("argv"), str):
        refuse(where, "argv", f"not a list of words; a command line is written {_SHELL_STEP}")
    if isinstance(entry.get("timeout"), str):
        refuse(where, "timeout", "expected a number of seconds, without quotes or a unit")


def _edit(step: StepFile, given: Iterable[str], folder: Path, where: str) -> RecipeStep:
    kind = "copy" if step.copy else "set"
    for name in given:
        if name != kind and name not in FIELDS_BESIDE_AN_EDIT:
            refuse(where, name, f"does not go with {kind}, which is a step of its own and runs no program")
    if step.set is not None:
        check_settings(step.set, where, kind)
        return RecipeStep(Action(SET_TOOL, to_builtins(step.set)), step.reuse)
    assert step.copy is not None
    if "\0" in step.copy.to:
        refuse(where, "copy.to", "holds a NUL character")
    if not os.path.exists(source := _beside(folder, step.copy.source)):
        _refuse_missing(source, where, "copy.from")
    if not (source.is_dir() or source.is_file()):
        refuse(where, "copy.from", f"{str(source)[:300]!r} is neither a file nor a folder")
    return RecipeStep(Action(COPY_TOOL, to_builtins(step.copy)), step.reuse, copied=source)


def _step(entry: Any, folder: Path, where: str) -> RecipeStep:
    check_values(entry, where)
    try:
        step = convert(entry, StepFile, where)
    except InvalidInput:
        _refuse_usual_mistakes(entry, where)
        raise
    if step.copy or step.set:
        return _edit(step, entry, folder, where)
    tool = step.tool or EXEC_TOOL
    if tool != EXEC_TOOL and step.argv:
        refuse(where, "argv", f"the tool {tool[:100]!r} takes args; leave out `tool` to run an argv")
    if tool == EXEC_TOOL and not step.argv:
        refuse(
            where,
            "argv" if step.tool else "tool",
            "missing; a step has `tool` and `args`, `argv`, `copy` or `set`",
        )
    if tool == EXEC_TOOL and step.args:
        refuse(where, "args", "does not go with argv")
    if step.env or step.secrets:
        _check_variables(step, where)
    user, argv = str(step.user), step.argv or ()
    for name, text in (("argv", "".join(argv)), ("cwd", step.cwd), ("user", user)):
        if "\0" in text:
            refuse(where, name, "holds a NUL character")
    action = Action(
        tool=tool,
        args=step.args,
        argv=tuple(map(str.encode, argv)),
        cwd=step.cwd.encode(),
        env={
            variable.encode(): None if value is None else value.encode()
            for variable, value in step.env.items()
        },
        stdin=step.stdin.encode(),
        user=user,
        network=step.network,
        merge_stderr=step.merge_stderr,
        session=step.session,
        limits=Limits(
            step.timeout, step.memory_bytes, step.processes, step.written_bytes, step.output_bytes, step.cpus
        ),
    )
    return RecipeStep(action, step.reuse, tuple(dict.fromkeys(step.secrets)))
