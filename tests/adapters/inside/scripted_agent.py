"""A Harbor agent and a verifier that run the commands they are given. A list is a method and its arguments."""

import asyncio
import json
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.verifier.verifier import Verifier


class Agent(BaseAgent):
    def __init__(self, *arguments, plan, **options):
        super().__init__(*arguments, **options)
        self.plan = json.loads(Path(plan).read_bytes())

    @staticmethod
    def name():
        return "scripted"

    def version(self):
        return "1"

    async def setup(self, environment):
        for command in self.plan.get("setup", []):
            await environment.exec(command, user="root")

    async def run(self, instruction, environment, context):
        seen = []
        for command in self.plan["run"]:
            if command == "HANG":
                Path("hanging").touch()
                await asyncio.Event().wait()
            if isinstance(command, list):
                await getattr(environment, command[0])(*command[1:])
                continue
            seen.append((await environment.exec(command)).stdout)
        context.metadata = {"seen": seen}


class ScopedVerifier(Verifier):
    """Opens the kind of scope that Harbor opens around an agent."""

    async def verify(self):
        with self.environment.scoped_exec_env({"JUDGE": "1"}):
            return await super().verify()
