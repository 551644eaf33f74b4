"""An Inspect task for a model behind a server, with a scorer whose value differs between epochs."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

from trajcache.adapters.inspect import continuations


@scorer(metrics=[accuracy()])
def graded():
    async def check(state, target):
        await sandbox().exec(["sh", "-c", "echo hidden answer | tee expected"])
        await get_model().generate("As a judge, look at the hidden answer.")
        return Score(value=CORRECT if state.epoch == 1 else INCORRECT)

    return check


@task
def served(log=None):
    fresh = [Sample("Take notes.", id="one", setup="echo set up > notes")]
    samples = continuations(log, 1, epoch=1) if log else fresh
    return Task(samples, solver=[use_tools(bash()), generate()], scorer=graded())
