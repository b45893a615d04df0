import pytest

import mlxrt
from tests.engine.support import KINDS, greedy, settled

DIGITS = {"regex": "[0-9]{12}", "temperature": 0}  # digits tokenise back to themselves


@pytest.mark.parametrize("architecture", KINDS)
def test_a_turn_prefills_only_what_is_new(load, checkpoint, architecture):
    model, cold = load(checkpoint(architecture)), load(checkpoint(architecture))
    chat = model.chat(system="the night is small", **DIGITS)
    first, second = chat.send("hello"), chat.send("what time is it")
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + len(first.tokens) - 1
    assert second.tokens == cold.generate(chat.messages[:-1], **DIGITS).tokens
    assert [message["role"] for message in chat.messages] == ["system", *["user", "assistant"] * 2]


def test_fork_and_undo(model):
    chat = model.chat(**greedy(8))
    chat.send("one")
    other, shared = chat.fork(), chat.messages
    two, three = chat.send("two"), other.send("three")
    assert chat.messages == [*shared, {"role": "user", "content": "two"}, two.message]
    assert other.messages == [*shared, {"role": "user", "content": "three"}, three.message]
    assert three.usage.cached_tokens > 0
    assert chat.undo() == {"role": "user", "content": "two"}
    assert chat.messages == shared
    assert chat.send("three").tokens == three.tokens
    chat.system = "be small"
    chat.clear()
    assert (chat.undo(), chat.messages) == (None, [{"role": "system", "content": "be small"}])


def test_a_cancelled_reply_is_kept_and_a_failed_turn_is_not(model):
    chat = model.chat()
    for chunk in chat.stream("one", **greedy(3000)):
        seen = chunk.text
        break
    kept = chat.messages
    assert kept[-1]["content"].startswith(seen)
    assert settled(model).completion_tokens < 3000
    with pytest.raises(mlxrt.GenerationError):
        chat.send("two", sampler=lambda *_: None)
    with pytest.raises(mlxrt.InvalidArgument):
        chat.send("two", temperature=-1)
    assert chat.messages == kept


def test_a_chat_that_outgrows_the_context_leaves_out_its_oldest_turns(load, checkpoint):
    model = load(checkpoint(), max_context=300)
    chat = model.chat(system="be small", **greedy(6))
    replies = [chat.send(f"day {number}") for number in range(20)]
    assert all(len(reply.tokens) == 6 for reply in replies)
    assert 0 < chat.dropped_turns < 19
    assert len(chat.messages) == 41
    prompt = [chat.messages[0], *chat.messages[1 + 2 * chat.dropped_turns : -1]]
    assert replies[-1].usage.prompt_tokens == model.count_tokens(prompt)
    with pytest.raises(mlxrt.ContextOverflow):
        chat.send("x" * 400)
    assert len(chat.messages) == 41


def test_tool_results_are_sent_as_messages(model):
    tool = {
        "type": "function",
        "function": {
            "name": "time",
            "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
        },
    }
    chat = model.chat(tools=[tool], parallel_tool_calls=False, temperature=0)
    [call] = chat.send("what time is it", tool_choice="time").tool_calls
    chat.send([{"role": "tool", "tool_call_id": call.id, "content": "night"}], max_tokens=2)
    assert [message["role"] for message in chat.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
