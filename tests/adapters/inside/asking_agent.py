"""Harbor agents that run the first line of each of their model's replies."""

import json

import litellm
from harbor.agents.base import BaseAgent
from harbor.llms.chat import Chat
from harbor.llms.lite_llm import LiteLLM


class _Agent(BaseAgent):
    def __init__(self, *arguments, url, **options):
        super().__init__(*arguments, **options)
        self.url = url

    @staticmethod
    def name():
        return "asking"

    def version(self):
        return "1"

    async def setup(self, environment):
        await environment.exec("echo installing")

    async def run(self, instruction, environment, context):
        prompt = instruction
        while (command := (await self.ask(prompt)).partition("\n")[0]) != "done":
            prompt = "It printed: " + (await environment.exec(command)).stdout


class InProcess(_Agent):
    """As Terminus does, through Harbor's own class."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.model = LiteLLM(self.model_name, api_base=self.url, collect_rollout_details=True)
        self.chat = Chat(self.model, interleaved_thinking=True)

    async def ask(self, prompt):
        return (await self.chat.chat(prompt)).content


class OutOfSight(_Agent):
    """As an installed agent does, with only a trajectory to show for it."""

    messages = ()

    async def ask(self, prompt):
        self.messages = [*self.messages, {"role": "user", "content": prompt}]
        answer = await litellm.acompletion(self.model_name, self.messages, api_base=self.url)
        self.messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        steps = [
            {"step_id": number, "source": "user" if number % 2 else "agent", "message": message["content"]}
            for number, message in enumerate(self.messages, 1)
        ]
        trajectory = {"agent": {"name": "asking", "version": "1"}, "steps": steps}
        (self.logs_dir / "trajectory.json").write_text(json.dumps(trajectory))
        return self.messages[-1]["content"]
