"""Recipes on their way to the daemon, and the replies to Realize."""

import os
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from pathlib import Path
from typing import Any

from trajcache import wire
from trajcache.actions import Action
from trajcache.client.forking import names_a_recipe
from trajcache.client.importing import OnProgress, import_request, run_import
from trajcache.client.options import OnOutput, Target, secret_values, target_text
from trajcache.client.results import Realized, Result, StepFailed, result_of, state_and_content
from trajcache.connection import Connection
from trajcache.errors import InvalidInput
from trajcache.names import ProvenanceName
from trajcache.recipe import Recipe, RecipeStep
from trajcache.v1 import trajcache_pb2 as pb

RecipeSource = Recipe | Mapping[str, Any] | str | os.PathLike[str]
# Called with a step's number: with None when the step starts, and with its result when it ends.
OnStep = Callable[[int, Result | None], object]
_HERE = Path()


def recipe_or_target(subject: Target | RecipeSource) -> Recipe | str:
    """Text is a recipe's path if it ends in .json or starts with ., / or ~."""
    if isinstance(subject, str):
        return load_recipe(subject) if names_a_recipe(subject) else target_text(subject)
    return target_text(subject.target) if hasattr(subject, "target") else load_recipe(subject)


def load_recipe(source: RecipeSource) -> Recipe:
    if isinstance(source, Recipe):
        return source
    if isinstance(source, str | os.PathLike):
        return Recipe.load(Path(os.path.expanduser(source)))
    return Recipe.parse(source, _HERE, "recipe")


def recipe_message(
    connection: Connection,
    recipe: Recipe,
    base: Target | None,
    secrets: Mapping[str, str] | None,
    on_progress: OnProgress | None = None,
) -> pb.Recipe:
    """Imports the files that it copies, and its base if that is a path or an image and `base` does not replace it."""
    message = pb.Recipe(reuse=wire.REUSE[recipe.reuse], keep_processes=recipe.keep_processes)
    given = secret_values(secrets) if secrets else {}
    for number, step in enumerate(recipe.steps, 1):
        try:
            values = {
                name: given[name] if name in given else secret_values(name)[name] for name in step.secrets
            }
            action = _with_stored_source(connection, step, on_progress)
        except InvalidInput as error:
            raise InvalidInput(f"{recipe.source}: step {number}: {error}") from None
        message.steps.add(action=wire.action_message(action, values), reuse=wire.REUSE[step.reuse])
    if base is None:
        base = recipe.require_base()
        if recipe.base_path or base.startswith("docker://"):
            request = import_request(recipe.entropy, None, recipe.rootfs, recipe.times)
            if not recipe.base_path:
                request.reference = base
            base = run_import(connection, request, on_progress, recipe.base_path)
    message.base = target_text(base)
    return message


def _with_stored_source(connection: Connection, step: RecipeStep, on_progress: OnProgress | None) -> Action:
    """A copy names its files by a state that has no times, so an edit changes the name and a touch does not."""
    if step.copied is None:
        return step.action
    request = import_request(None, times="ignore")
    request.plain_files = True
    args = step.action.args | {"from": str(run_import(connection, request, on_progress, step.copied).state)}
    return Action(step.action.tool, args if step.copied.is_dir() else args | {"file": step.copied.name})


def follow_realize(
    responses: Iterable[pb.RealizeResponse], source: str, on_step: OnStep | None, on_output: OnOutput | None
) -> Realized:
    step, ending = 0, "exited"
    stdout: list[bytes] = []
    stderr: list[bytes] = []
    for response in responses:
        if response.step and response.step != step:
            step, ending, stdout, stderr = response.step, "exited", [], []
        if response.started and on_step:
            on_step(step, None)
        take_output(response, stdout, stderr, on_output)
        if response.HasField("step_result"):
            ending = wire.ENDING_OF.get(response.step_result.ending, "exited")
            if on_step:
                on_step(step, result_of(response.step_result, b"".join(stdout), b"".join(stderr)))
    result = response.result
    state, content = state_and_content(result)
    status = wire.STATUS_OF.get(result.status, "executed")
    if result.failed_step:
        how = f"exit code {result.exit_code}" + ("" if ending == "exited" else f" ({ending})")
        message = f"{source}: step {result.failed_step} failed with {how}"
        output = b"".join(stdout), b"".join(stderr)
        failure = StepFailed(message, result.failed_step, result.exit_code, *output, state, status)
        if tail := (output[1] or output[0])[-2000:].decode(errors="replace").strip():
            failure.add_note(tail)
        raise failure
    return Realized(state, content, status, result.reason, ProvenanceName(result.name), result.executed_steps)


def take_output(
    piece: pb.RealizeResponse | pb.ExecResponse,
    stdout: MutableSequence[bytes],
    stderr: MutableSequence[bytes],
    on_output: OnOutput | None,
) -> None:
    if data := piece.stdout:
        stdout.append(data)
        if on_output:
            on_output("stdout", data)
    if data := piece.stderr:
        stderr.append(data)
        if on_output:
            on_output("stderr", data)
