from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import mlxrt
from tests.engine.support import KINDS, greedy, held_engine, settled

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


def test_a_turns_options_win_however_they_are_spelt(model):
    chat = model.chat(temperature=0, max_tokens=12, regex="[0-9]+", seed=4)
    reply = chat.send("hello", sampling=mlxrt.Sampling(temperature=5), choices=["yes", "no"])
    assert reply.text in ("yes", "no")
    chat.clear()
    hot = chat.send("hello", sampling=mlxrt.Sampling(temperature=5))
    alone = {"max_tokens": 12, "regex": "[0-9]+", "seed": 4}
    assert hot.tokens == model.generate("hello", temperature=5, **alone).tokens
    assert hot.tokens != model.generate("hello", temperature=0, **alone).tokens


def test_threads_take_turns_and_the_history_stays_readable(model):
    chat = model.chat(**greedy(4))
    with ThreadPoolExecutor(3) as pool:
        with held_engine():
            first = chat.stream("one")
            waiting = [pool.submit(chat.send, text) for text in ("two", "three")]
            assert not wait(waiting, timeout=0.05).done
            assert pool.submit(lambda: chat.messages).result(10) == []
        replies = [each.result().text for each in waiting]
    assert chat.messages[1] == first.result().message
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 3
    assert sorted(message["content"] for message in chat.messages[3::2]) == sorted(replies)


@pytest.mark.parametrize("path", [None, 3, "a\0b", "~nobody-of-this-name/chat"])
def test_a_bad_path_is_refused_in_mlxrts_own_words(model, checkpoint, path):
    with pytest.raises(mlxrt.InvalidArgument):
        mlxrt.load(checkpoint(), cache_dir=path or 0)
    for use in (model.load_chat, model.load_session, model.chat().save, model.session().save):
        with pytest.raises(mlxrt.InvalidArgument):
            use(path)


def test_a_continued_reply_is_one_message(model):
    chat = model.chat(**greedy(4))
    turn = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "the"}]
    reply = chat.send(turn, continue_final_message=True)
    assert chat.messages == [turn[0], {"role": "assistant", "content": "the" + reply.text}]


def test_a_turn_that_is_not_plain_data_is_refused(model):
    chat = model.chat()
    with pytest.raises(mlxrt.InvalidArgument, match="plain data"):
        chat.send({"role": "user", "content": (word for word in "ab")})
    assert chat.messages == []


def test_a_long_turn_that_fails_leaves_the_chat_as_it_was(load, checkpoint):
    def broken(logits, tokens):
        raise RuntimeError

    model = load(checkpoint(), max_context=400)
    chat, twin = (model.chat(max_tokens=3, temperature=0) for _ in range(2))
    for each in (chat, twin):
        for _ in range(3):
            each.send("the red cat and the dog")
    with pytest.raises(mlxrt.GenerationError):
        chat.send(" one" * 330, sampler=broken)
    assert chat.dropped_turns == 0
    assert chat.send("why").usage.prompt_tokens == twin.send("why").usage.prompt_tokens
