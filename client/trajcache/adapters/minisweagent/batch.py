"""mini-swe-agent's SWE-bench runner, which gives an instance's image only to the classes that it knows."""

import os
import threading
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template
from minisweagent.run.benchmarks import swebench
from minisweagent.run.benchmarks.utils.common import ProgressTrackingAgent

from trajcache.adapters.minisweagent.continuing import ContinuingAgent, Past
from trajcache.adapters.minisweagent.environment import Environment
from trajcache.client.host_files import replacing

_UNFINISHED = "unfinished.json"
_JOB = "trajcache-job"
_naming = threading.Lock()
_process_instance = swebench.process_instance


class _Agent(ProgressTrackingAgent, ContinuingAgent):
    pass


def _environment(config: dict[str, Any], instance: dict[str, Any]) -> Environment:
    options = {
        key: value for key, value in config.get("environment", {}).items() if key != "environment_class"
    }
    options["image"] = swebench.get_swebench_docker_image_name(instance)
    if startup := config.get("run", {}).get("env_startup_command"):
        options["setup"] = [
            *options.get("setup", []),
            Template(startup, undefined=StrictUndefined).render(**instance),
        ]
    agent = config["agent"]
    if not agent["output_path"].exists():
        return Environment(**options)
    past = agent["past"] = Past.load(agent["output_path"])
    return past.environment(options)


def _process(instance: dict[str, Any], output: Path, config: dict[str, Any], progress: Any) -> None:
    """Saves after every turn, so that the same command resumes a batch that crashed."""
    unfinished = output / instance["instance_id"] / _UNFINISHED
    agent = config.get("agent", {}) | {"output_path": unfinished}
    environment = {"job": _job(output), "task": instance["instance_id"]} | config.get("environment", {})
    _process_instance(instance, output, config | {"agent": agent, "environment": environment}, progress)
    unfinished.unlink(missing_ok=True)


def _job(output: Path) -> str:
    """Kept in the output folder, so that a batch which is resumed stays one job."""
    with _naming:
        if not (path := output / _JOB).exists():
            with replacing(path) as file:
                file.write(f"{output.resolve().name}/{os.urandom(4).hex()}\n".encode())
        return path.read_text().strip()


def main(arguments: list[str], program: str) -> None:
    swebench.get_sb_environment = _environment
    swebench.process_instance = _process
    swebench.ProgressTrackingAgent = _Agent
    swebench.app(arguments, prog_name=program)
