"""What coding agents send to a server: two sessions, three sub-agents, and requests for titles.

The history is scripted, so that every server gets the same requests. Tools are described, called
and answered in the text, as only some templates could render them otherwise.
"""

from collections.abc import Sequence

from mlxrt.bench.jobs import BenchRequest, Skipped
from mlxrt.bench.prompts import Message, Prompts

CONTEXT = 4096  # tokens that are enough for any one request
# Sizes in tokens. Real ones are several times these, in about the same proportions.
_SYSTEM = 2000
_SUB_AGENT_SYSTEM = 600
_TITLE_SYSTEM = 60
_TASK = 40
_THOUGHT = 16
_CALL = 16
_TITLE = 10
_PAUSE = 2.0  # seconds before a user speaks again; real ones take most of a minute


class _Script:
    def __init__(self, prompts: Prompts, scale: float) -> None:
        self.jobs: list[BenchRequest] = []
        self._prompts = prompts
        self._scale = scale

    def text(self, tokens: int) -> str:
        return self._prompts.code(round(tokens * self._scale))

    def system(self, tokens: int) -> Message:
        return self._prompts.system(self.text(tokens))

    def send(
        self, messages: list[Message], count: int, awaits: Sequence[int], pause: float = 0
    ) -> int:
        count = max(round(count * self._scale), 2)
        options = self._prompts.endless()
        self.jobs.append(
            BenchRequest(messages, count, options, awaits=tuple(awaits), pause=pause * self._scale)
        )
        return len(self.jobs) - 1


class _Agent:
    """Each request waits for the reply to the one before."""

    def __init__(self, script: _Script, system: Message, awaits: Sequence[int] = ()) -> None:
        self.awaits = list(awaits)
        self._script = script
        self._history = [system]
        self._thoughts: dict[int, str] = {}  # by the place of their reply in the history

    def ask(self, reply: int, title: Message | None = None) -> None:
        """A user's message. Templates then drop the reasoning of all replies before it."""
        task = {"role": "user", "content": self._script.text(_TASK)}
        if title:
            self._script.send([title, task], _TITLE, self.awaits)
        self._thoughts.clear()
        self._send(task, reply, _PAUSE if len(self._history) > 1 else 0)

    def answer(self, result: int, reply: int) -> None:
        """A tool's result. The call before it is never quite what the model wrote."""
        self._thoughts[len(self._history) - 1] = f"{self._script.text(_THOUGHT)}\n\n"
        self._send({"role": "user", "content": f"Result:\n{self._script.text(result)}"}, reply)

    def clear_result(self, number: int) -> None:
        """As agents do with old results, to save context."""
        results = [at for at, each in enumerate(self._history) if each["content"][:7] == "Result:"]
        self._history[results[number]] = {"role": "user", "content": "Result: [cleared]"}

    def _send(self, message: Message, reply: int, pause: float = 0) -> None:
        self._history.append(message)
        messages = [
            each | {"content": self._thoughts.get(place, "") + each["content"]}
            for place, each in enumerate(self._history)
        ]
        self.awaits = [self._script.send(messages, reply, self.awaits, pause)]
        self._history.append({"role": "assistant", "content": self._script.text(_CALL)})


def mix(prompts: Prompts, scale: float = 1) -> list[BenchRequest]:
    if prompts.context < CONTEXT * scale:
        raise Skipped(f"it needs a context of {CONTEXT:,} tokens")
    script = _Script(prompts, scale)
    system, delegated, title = map(script.system, (_SYSTEM, _SUB_AGENT_SYSTEM, _TITLE_SYSTEM))

    first = _Agent(script, system)
    first.ask(reply=32, title=title)
    first.answer(result=250, reply=24)

    second = _Agent(script, system, first.awaits)
    second.ask(reply=32, title=title)
    second.answer(result=200, reply=24)
    second.answer(result=60, reply=48)

    first.answer(result=80, reply=48)
    sub_agents = [_Agent(script, delegated, first.awaits) for _ in range(3)]
    for agent, result in zip(sub_agents, (100, 150, 250), strict=True):
        agent.ask(reply=24)
        agent.answer(result, reply=40)
    first.awaits = [job for agent in sub_agents for job in agent.awaits]
    first.answer(result=120, reply=32)

    first.ask(reply=32, title=title)
    first.answer(result=100, reply=24)
    first.clear_result(2)
    first.answer(result=100, reply=24)
    return script.jobs
