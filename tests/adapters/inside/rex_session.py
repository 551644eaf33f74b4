"""Uses the SWE-ReX deployment as SWE-agent does, with a new event loop for each call, and writes down what it saw."""

import asyncio
import json
import sys
from pathlib import Path

from swerex.runtime import abstract as rex

from trajcache.adapters.swerex import Config

seen = {}


def outcome(call):
    try:
        return asyncio.run(call)
    except Exception as error:
        return type(error).__name__


def say(runtime, command, **options):
    answer = outcome(runtime.run_in_session(rex.BashAction(command=command, **{"timeout": 60} | options)))
    return answer if isinstance(answer, str) else [answer.output, answer.exit_code]


def started(state):
    deployment = Config(state=state, network=False).get_deployment()
    asyncio.run(deployment.start())
    with deployment.phase("setup"):
        asyncio.run(
            deployment.runtime.create_session(rex.CreateBashSessionRequest(startup_source=["/start"]))
        )
    return deployment, deployment.runtime


deployment, runtime = started(sys.argv[1])
with deployment.phase("setup"):
    asyncio.run(runtime.upload(rex.UploadRequest(source_path=sys.argv[2], target_path="/tools")))
    seen["drawn"] = say(runtime, "head -c8 /dev/urandom | od -An -x")
say(runtime, "cd /tools; export WHO=me; greet() { echo hello $WHO $OPENED; }")
point = runtime.rollout.point
seen["carried"] = say(runtime, "greet; cat tool; printf '\\e[1mbold\\xff' >&2")
seen["failing"] = [say(runtime, "(exit 3)", check=check) for check in ("raise", "silent", "ignore")]
seen["syntax"] = [say(runtime, "touch ran\n(a"), say(runtime, "ls")]
seen["timeout"] = say(runtime, "echo so far; sleep 600", timeout=2)
seen["interrupt"] = asyncio.run(runtime.run_in_session(rex.BashInterruptAction())).output

typing = {"is_interactive_command": True, "expect": [">>> "]}
say(runtime, "python3 -q", **typing)
seen["typed"] = say(runtime, "import os; print(os.getcwd(), os.environ['WHO'], os.isatty(0))", **typing)
say(runtime, "open('typed', 'w').write('by hand\\r\\n'); exit()", is_interactive_quit=True)
seen["read"] = asyncio.run(runtime.read_file(rex.ReadFileRequest(path="/tools/typed"))).content
seen["stuck"] = say(runtime, "trap '' INT; sleep 600", **typing, timeout=0.5)
asyncio.run(runtime.run_in_session(rex.BashInterruptAction()))
seen["after"] = say(runtime, "WHO=later; greet")

say(runtime, "echo ready steady", expect=["ready "])
runtime._shells["default"]._program.wait()
seen["after its end"] = say(runtime, "greet")

seen["absent"] = [
    outcome(runtime.read_file(rex.ReadFileRequest(path="/absent"))),
    outcome(runtime.execute(rex.Command(command="absent"))),
    say(runtime, "true", session="absent"),
]
seen["alone"] = asyncio.run(
    runtime.execute(rex.Command(command="echo $A ${HOME-unset}", shell=True, env={"A": "1"}))
).stdout
asyncio.run(runtime.close_session(rex.CloseBashSessionRequest()))
asyncio.run(runtime.create_session(rex.CreateBashSessionRequest()))
seen["reopened"] = say(runtime, "echo $PWD $WHO")
seen["alive"] = [bool(asyncio.run(deployment.is_alive()))]
asyncio.run(deployment.stop())
seen["alive"].append(bool(asyncio.run(runtime.is_alive())))

deployment, runtime = started(point)
seen["continued"] = say(runtime, "greet; pwd")
asyncio.run(deployment.stop())

deployment, runtime = started(sys.argv[1])
with deployment.phase("setup"):
    asyncio.run(runtime.upload(rex.UploadRequest(source_path=sys.argv[2], target_path="/tools")))
    seen["drawn again"] = say(runtime, "head -c8 /dev/urandom | od -An -x")
asyncio.run(deployment.stop())
Path("seen.json").write_text(json.dumps(seen))
