"""Four made-up kinds of agent work. They show the shape of the answer and measure no real benchmark.

Every tool is a line of shell over plain files in one new folder, so the rollouts replay on any state.
"""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from trajcache.actions import Action
from trajcache.annotations import Different, Tool
from trajcache.tools import Toolbox
from trajcache.tools.shipped import SHELL_TOOL, SHIPPED_TOOLS
from trajcache.trajectories import ToolCall, Trajectory

_MODULES = ["api", "models", "views", "util"]
_TABLES = ["orders", "users", "items"]


def _tool(script: str, *arguments: str, **claims: Any) -> Tool:
    run = ["/bin/sh", "-c", f"cd synthetic && {script}", "tool", *(f"{{{name}}}" for name in arguments)]
    return Tool(run=run, args=dict.fromkeys(arguments, "string"), deterministic=True, **claims)


_TOOLS = {
    "install": _tool('echo installed >"package-$1"', "package", idempotent=True, commutes_with="install"),
    "search": _tool('grep -l -- "$1" *.py', "text", mutates=False),
    "edit": _tool(
        'echo "$2" >"$1.py"', "module", "text", idempotent=True, commutes_with={"edit": Different("module")}
    ),
    "select": _tool('grep -c -- "$2" "$1"', "table", "where", mutates=False),
    "insert": _tool('echo "$2" >>"$1"', "table", "row", commutes_with={"insert": Different("table")}),
    "read_page": _tool("cat page", mutates=False),
    "navigate": _tool('echo "$1" >page', "url", idempotent=True),
    "fill": _tool(
        'echo "$2" >"field-$1"', "field", "text", idempotent=True, commutes_with={"fill": Different("field")}
    ),
    "open_tab": _tool('mkdir "tab-$1"', "url"),
    "close_tab": _tool('rmdir "tab-$1"', "url", inverse_of="open_tab"),
}


def _call(tool: str, **args: str) -> Action:
    return Action(tool=tool, args=args)


def _sh(command: str) -> Action:
    return _call(SHELL_TOOL, command=f"mkdir -p synthetic && cd synthetic && {command}")


def _shell(random: Random) -> Iterator[Action]:
    yield _sh("seq 1 500 >numbers")
    looks = ["ls", "wc -l numbers", "head -3 numbers", "tail -3 numbers", "grep -c 7 numbers"]
    for change in ("sort -r numbers >sorted", "grep 5 sorted >answer"):
        yield from map(_sh, random.sample(looks, random.randint(1, 3)))
        yield _sh(change)
    yield _sh("wc -l answer")


def _repository(random: Random) -> Iterator[Action]:
    yield _sh(f"for name in {' '.join(_MODULES)}; do echo pass >$name.py; done")
    for package in random.sample(["attrs", "click", "pytest", "requests"], 4):
        yield _call("install", package=package)
    for module in random.sample(_MODULES, random.randint(1, 3)):
        yield _call("search", text=random.choice(["pass", "p", "s"]))
        yield _call("read_file", path=f"synthetic/{module}.py")
    for module in random.sample(_MODULES[:2], 2):
        edit = _call("edit", module=module, text=random.choice(["fixed", "fixed", "broken"]))
        yield from [edit] * random.choice([1, 1, 2])
    yield _sh("grep -c fixed *.py | sort")


def _sql(random: Random) -> Iterator[Action]:
    yield _sh(f"for name in {' '.join(_TABLES)}; do seq 1 100 >$name; done")
    for table in random.sample(_TABLES, 3):
        for _ in range(random.randint(2, 4)):
            yield _call("select", table=random.choice(_TABLES), where=str(random.randint(1, 4)))
        yield _call("insert", table=table, row="101")


def _browser(random: Random) -> Iterator[Action]:
    yield _sh("echo home >page")
    for url in ("search", f"result-{random.randint(1, 3)}"):
        yield _call("navigate", url=url)
        yield from [_call("read_page")] * random.randint(1, 2)
        if random.random() < 0.3:
            yield from (_call("open_tab", url="help"), _call("read_page"), _call("close_tab", url="help"))
        yield _sh(f"echo click-{random.randint(1, 2)} >>page")
    for field in random.sample(["name", "address"], 2):
        yield _call("fill", field=field, text="example")
    yield _sh("cat field-* >submitted")


WORKLOADS: dict[str, Callable[[Random], Iterator[Action]]] = {
    "shell": _shell,
    "repository": _repository,
    "sql": _sql,
    "browser": _browser,
}


def workload_toolbox() -> Toolbox:
    return Toolbox(SHIPPED_TOOLS | _TOOLS)


def synthetic_rollouts(workload: str, count: int) -> list[Trajectory]:
    """The same rollouts every time."""
    random = Random(workload)
    rollouts = [[*WORKLOADS[workload](random)] for _ in range(count)]
    return [
        Trajectory(
            f"{workload} {number}", "synthetic", workload, [ToolCall(each, exit_code=0) for each in actions]
        )
        for number, actions in enumerate(rollouts, 1)
    ]
