"""A streamed tool loop and structured output through four libraries.

Opt in with `pip install ".[clients]"`. The model is random, so a grammar and a bias steer it.
"""

import asyncio
import json
import os
import socket
from importlib.util import find_spec
from typing import Literal

import pydantic
import pytest

from tests import tiny
from tests.server.steering import FEED, token

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("agents", "langchain_openai", "litellm", "pydantic_ai"))),
    reason="needs the clients extra",
)
QUESTION, RESULT, ANSWER = "Feed the pet.", "the bowl is full", "Done at last"
# A call if one is demanded, and else the answer.
STEERING = {"regex": ANSWER, "logit_bias": {str(token("D")): 50, str(tiny.TURN_END): 100}}
OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Set before a library is imported, since some would call home even then."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    elsewhere, resolve, connect = [], socket.getaddrinfo, socket.socket.connect

    def local(host):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            elsewhere.append(host)
            raise OSError(f"{host} is not the server")
        return host

    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: resolve(local(host), *a, **k))
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: connect(s, (local(to[0]), to[1])))
    yield
    assert not elsewhere


@pytest.fixture
def address(server):
    return {"base_url": f"{server.url}/v1", "api_key": server.api_key}


@pytest.fixture
def feed():
    """A tool that must be called once."""
    calls = []

    def feed(kind: Literal["cat", "dog"], tame: bool) -> str:
        """Feed a pet."""
        calls.append(Pet(kind=kind, tame=tame))
        return RESULT

    yield feed
    assert len(calls) == 1


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(address, feed, responses):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    settings = {"model": "m", "use_responses_api": responses, **address}
    model = ChatOpenAI(**settings, extra_body=STEERING, use_previous_response_id=responses)
    history, feed = [("user", QUESTION)], tool(feed)
    first, *rest = model.bind_tools([feed], tool_choice="required").stream(history)
    called = sum(rest, first)
    history += [called, *map(feed.invoke, called.tool_calls)]
    assert "".join(each.text for each in model.bind_tools([feed]).stream(history)) == ANSWER
    assert isinstance(ChatOpenAI(**settings).with_structured_output(Pet).invoke(QUESTION), Pet)


def test_litellm(address, feed):
    import litellm

    litellm.telemetry = False
    history = [{"role": "user", "content": QUESTION}]

    def ask(**options):
        tools = [{"type": "function", "function": FEED}]
        chunks = litellm.completion(
            "openai/m", history, stream=True, tools=tools, extra_body=STEERING, **address, **options
        )
        return litellm.stream_chunk_builder(list(chunks)).choices[0].message

    reply = litellm.completion("openai/m", history, response_format=Pet, **address)
    Pet.model_validate_json(reply.choices[0].message.content)
    history.append(ask(tool_choice="required"))
    for call in history[-1].tool_calls:
        result = feed(**json.loads(call.function.arguments))
        history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert ask().content == ANSWER


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(address, feed, kind):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    def settings(context):
        first = len(context.messages) <= 1
        return {"extra_body": STEERING | ({"tool_choice": "required"} if first else {})}

    async def run():
        model = getattr(openai, kind)("m", provider=OpenAIProvider(**address))
        async with Agent(model, tools=[feed], model_settings=settings).run_stream(QUESTION) as run:
            assert "".join([text async for text in run.stream_text(delta=True)]) == ANSWER
        one_call = {"extra_body": {"logit_bias": STEERING["logit_bias"]}}
        for output in (Pet, NativeOutput(Pet)):
            agent = Agent(model, output_type=output, model_settings=one_call)
            assert isinstance((await agent.run(QUESTION)).output, Pet)

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_openai_agents(address, feed, kind):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    async def run():
        model = getattr(agents, kind)("m", AsyncOpenAI(**address))
        settings = agents.ModelSettings(tool_choice="required", extra_body=STEERING)
        tools = [agents.function_tool(feed)]
        feeder = agents.Agent("feeder", model=model, tools=tools, model_settings=settings)
        chained = kind == "OpenAIResponsesModel"
        streamed = agents.Runner.run_streamed(feeder, QUESTION, auto_previous_response_id=chained)
        events = [e.data async for e in streamed.stream_events() if e.type == "raw_response_event"]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == streamed.final_output == ANSWER
        result = await agents.Runner.run(agents.Agent("a", model=model, output_type=Pet), QUESTION)
        assert isinstance(result.final_output, Pet)

    asyncio.run(run())
