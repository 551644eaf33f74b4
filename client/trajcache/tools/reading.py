"""Reading an annotations file, or an MCP tool list, into checked tool definitions."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from trajcache.actions import EXEC_TOOL
from trajcache.annotations import Annotations, Different, McpTool, Same, Tool
from trajcache.edits import EDIT_TOOLS
from trajcache.text.documents import check_keys, check_values, convert, parse, refuse, suggestion
from trajcache.tools.arguments import argument_problem, placeholder
from trajcache.tools.shipped import SHIPPED_TOOLS

_HOW_IT_RUNS = ("run", "args", "env", "stdin")


def read_tools(data: bytes, source: str) -> dict[str, Tool]:
    """The shipped tools, with the file's tools added or laid over them."""
    document = parse(data, source)
    if isinstance(document, dict) and "result" in document and "tools" not in document:
        document = document["result"]
    if isinstance(document, list):
        document = {"tools": document}
    entries = document.get("tools") if isinstance(document, dict) else None
    check_keys(document, source)
    if isinstance(entries, list):
        added = _mcp_tools(entries, source)
    else:
        convert(document | {"tools": {}} if isinstance(entries, dict) else document, Annotations, source)
        check_keys(entries, source, "tools")
        added = {name: _tool(name, entry, _place(source, name)) for name, entry in document["tools"].items()}
    tools = SHIPPED_TOOLS | added
    for name, tool in added.items():
        where = _place(source, name)
        if not name or not name.isprintable():
            refuse(where, "", "a tool's name must be printable and not empty")
        if name in EDIT_TOOLS:
            refuse(where, "", "the name is reserved for the steps of recipes; give your tool another")
        if name == EXEC_TOOL and any(getattr(tool, field) for field in _HOW_IT_RUNS):
            refuse(where, "", "exec always runs the step's argv; give your tool another name")
        _check_parameters(tool, where)
        _check_templates(tool, where)
        _check_relations(tool, tools, where)
        for index, pattern in enumerate(tool.volatile):
            if isinstance(pattern, str):
                _check_pattern(pattern.encode(), where, f"volatile[{index}]")
            elif not {".", ".."}.isdisjoint(pattern.path.split("/")):
                refuse(
                    where, f"volatile[{index}].path", "has `.` or `..`; a relative path matches in any folder"
                )
            elif pattern.path.startswith(("~/", "$HOME/")):
                refuse(where, f"volatile[{index}].path", "is not expanded; write the home folder in full")
    return tools


def _place(source: str, name: str) -> str:
    return f"{source}: tool {name[:100]!r}"


def _tool(name: str, entry: Any, where: str) -> Tool:
    check_values(entry, where)
    tool = convert(entry, Tool, where)
    if name in SHIPPED_TOOLS and tool.run is None and tool.args is None:
        shipped = SHIPPED_TOOLS[name]
        if tool.volatile:
            tool = replace(tool, volatile=list(dict.fromkeys([*tool.volatile, *shipped.volatile])))
        return replace(shipped, **{field: getattr(tool, field) for field in entry})
    return tool


def _mcp_tools(entries: list[Any], source: str) -> dict[str, Tool]:
    tools = {}
    for number, entry in enumerate(entries, 1):
        where = f"{source}: MCP tool {number}"
        if isinstance(entry, dict) and "inputSchema" not in entry:
            refuse(where, "inputSchema", 'missing; outside MCP lists, "tools" is an object keyed by name')
        listed = convert(entry, McpTool, where)
        # Only what is kept is checked: a schema may well hold a bound that no argument could.
        check_values([listed.description, entry.get("annotations"), *listed.input_schema.properties], where)
        if listed.name in tools:
            refuse(where, "name", f"{listed.name!r} is given twice")
        tools[listed.name] = listed.as_tool()
    return tools


def _check_pattern(pattern: str | bytes, where: str, field: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        refuse(where, field, f"not a regular expression: {error}")


def _check_parameters(tool: Tool, where: str) -> None:
    for name, parameter in tool.parameters.items():
        if parameter.pattern is not None:
            _check_pattern(parameter.pattern, where, f"args.{name}.pattern")
        if parameter.default is not None and (problem := argument_problem(parameter, parameter.default)):
            refuse(where, f"args.{name}.default", problem)


def _check_templates(tool: Tool, where: str) -> None:
    parameters = tool.parameters
    templates = {f"run[{index}]": word for index, word in enumerate(tool.run or ())}
    templates |= {f"env.{variable}": value for variable, value in tool.env.items()}
    templates["stdin"] = tool.stdin or ""
    for variable in tool.env:
        if not variable or "=" in variable or "\0" in variable:
            refuse(where, "env", f"{variable!r} cannot be the name of a variable")
    for field, template in templates.items():
        if (name := placeholder(template)) is not None:
            if name not in parameters:
                refuse(where, field, f"{name!r} is not in args{suggestion(name, parameters)}")
            continue
        if "\0" in template and field != "stdin":
            refuse(where, field, "holds a NUL character")
        for name in re.findall(r"(?<!\$)\{([\w-]+)\}", template):
            if name in parameters:
                fix = f'make "{{{name}}}" a word of its own, and read it in a script as "$1"'
                refuse(where, field, f"an argument is never pasted into text; {fix}")


def _check_relations(tool: Tool, tools: Mapping[str, Tool], where: str) -> None:
    relations: dict[str, Mapping[str, bool | Different | Same]]
    relations = {"commutes_with": tool.commutations, "inverse_of": tool.inverses}
    for relation, claims in relations.items():
        for name, claim in claims.items():
            if name not in tools:
                refuse(where, relation, f"unknown tool {name!r}{suggestion(name, tools)}")
            if isinstance(claim, bool):
                continue
            sides = zip(*claim.pairs, strict=True) if isinstance(claim, Same) else (claim.mine, claim.theirs)
            for owner, noun, arguments in zip((tool, tools[name]), ("this tool", name), sides, strict=True):
                for argument in arguments:
                    if argument not in owner.parameters:
                        hint = suggestion(argument, owner.parameters)
                        refuse(where, f"{relation}.{name}", f"{noun} has no argument {argument!r}{hint}")
