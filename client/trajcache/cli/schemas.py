"""The JSON Schemas of the files that users write, made from the models that read them."""

from typing import Any

import msgspec

from trajcache.annotations import Annotations
from trajcache.recipe import EDIT_FIELDS, FIELDS_BESIDE_AN_EDIT, RecipeFile

MODELS = {"annotations": Annotations, "recipe": RecipeFile}


def json_schema(kind: str) -> dict[str, Any]:
    schema = msgspec.json.schema(MODELS[kind])
    if kind == "recipe":
        named_tool = {"tool": {"type": "string", "not": {"const": "exec"}}, "argv": {"type": "null"}}
        bare_argv = {
            "tool": {"enum": ["exec", None]},
            "argv": {"type": "array"},
            "args": {"maxProperties": 0},
        }
        no_edit = {name: {"type": "null"} for name in EDIT_FIELDS}
        schema["$defs"]["StepFile"]["oneOf"] = [
            {"required": ["tool"], "properties": named_tool | no_edit},
            {"required": ["argv"], "properties": bare_argv | no_edit},
            *(
                {
                    "required": [name],
                    "properties": {name: {"type": "object", "minProperties": 1}},
                    "propertyNames": {"enum": [name, *FIELDS_BESIDE_AN_EDIT]},
                }
                for name in EDIT_FIELDS
            ),
        ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"TrajCache {kind}", **schema}
