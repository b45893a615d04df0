"""`chat.run` calls Python functions until the model answers."""

import asyncio

import pytest

import mlxrt
from mlxrt.api.functions import Toolbox


def add(a: int, b: int) -> dict:
    """Add."""
    return {"sum": a + b}


def fail() -> None:
    raise ValueError("the line is busy")


async def ping() -> str:
    return "pong"


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("add", {"a": 1, "b": "2"}, '{"sum":3}'),
        ("add", {"a": "one", "b": 2}, "Error: a: Input should be a valid integer"),
        ("add", {"a": 1}, "Error: b: Missing"),
        ("add", {"a": 1, "b": 2, "c": 3}, "Error: c: Unexpected"),
        ("fail", {}, "Error: ValueError: the line is busy"),
        ("exec", {}, "Error: LookupError: there is no tool 'exec', only add, fail"),
    ],
)
def test_a_bad_call_or_an_exception_is_the_result(name, arguments, result):
    toolbox, call = Toolbox([add, fail]), mlxrt.ToolCall("1", name, arguments)
    message = toolbox.answer(call)
    assert message["content"].startswith(result)
    assert message == asyncio.run(toolbox.answer_async(call))


def test_the_steps_are_bounded_and_end_in_an_answer(checkpoint):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_steps": 1}
    with mlxrt.load(checkpoint()) as model:
        chat = model.chat(max_tokens=80, temperature=0)
        with pytest.raises(mlxrt.InvalidArgument, match="arun"):
            chat.run("Go.", tools=[ping], **options)
        reply = asyncio.run(chat.arun("Go.", tools=[ping], **options))
        assert not reply.tool_calls and len(repr(reply)) < 300
        assert [each["role"] for each in chat.messages] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        assert chat.messages[2]["content"] == "pong"
        chat.run("Again.", tools=[fail], **options)
        assert "busy" in chat.messages[-2]["content"]
        assert repr(chat).startswith("<mlxrt.Chat of 8 messages")
