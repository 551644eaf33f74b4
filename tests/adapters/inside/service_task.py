"""An Inspect task whose command calls back into the harness, while another command beside it is cancelled."""

import anyio
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox, sandbox_service

CALLER = """
import os, sys, time
sys.path.append("/var/tmp/sandbox-services/sums")
from sums import call_sums
print(call_sums("add", a=2, b=3))
while not os.path.exists("/go"):
    time.sleep(0.02)
"""


@solver
def calls_back():
    async def add(a, b):
        return a + b

    async def solve(state, generate):
        async def call():
            state.metadata["sum"] = (await sandbox().exec(["python3", "-c", CALLER], timeout=120)).stdout

        started = anyio.Event()
        async with anyio.create_task_group() as tasks:
            methods, until = {"add": add}, lambda: "sum" in state.metadata
            tasks.start_soon(lambda: sandbox_service("sums", methods, until, sandbox(), started=started))
            await started.wait()
            tasks.start_soon(call)
            async with anyio.create_task_group() as doomed:
                doomed.start_soon(sandbox().exec, ["sh", "-c", "echo kept > /partial; sleep 600"])
                await sandbox().exec(["sh", "-c", "until [ -s /partial ]; do sleep 0.02; done"], timeout=120)
                doomed.cancel_scope.cancel()
            await sandbox().write_file("/go", "")
        state.metadata["partial"] = await sandbox().read_file("/partial")
        state.metadata["polling"] = sandbox().default_polling_interval()
        return state

    return solve


@task
def service():
    return Task([Sample("Add.")], solver=calls_back(), model="mockllm/model")
