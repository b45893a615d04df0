"""Tools through the public interface, on a real model that was never trained to use them."""

import jsonschema
import pytest

import mlxrt
from tests import tiny
from tests.text.support import says, tool

WEATHER = tool("weather", ["city"], city={"type": "string", "maxLength": 20})
REPORT = tool("report", ["degrees"], degrees={"type": "integer", "minimum": -50, "maximum": 50})


@pytest.mark.slow
def test_a_two_step_tool_loop():
    tools = {one["function"]["name"]: one for one in (WEATHER, REPORT)}
    options = {"tools": list(tools.values()), "temperature": 0}
    messages = [says("user", "What is the weather in Paris?")]
    with mlxrt.load(tiny.SMOL, progress=False) as model:
        replies = []
        for _ in range(2):
            reply = model.generate(messages, tool_choice="required", max_tokens=80, **options)
            assert (reply.finish_reason, reply.text) == ("tool_calls", "")
            (call,) = reply.tool_calls
            jsonschema.validate(call.arguments, tools[call.name]["function"]["parameters"])
            messages += [reply.message, says("tool", "21 degrees", tool_call_id=call.id)]
            replies.append(reply)
    first, second = replies
    assert first.tool_calls[0].name == "weather"
    assert "Paris" in first.tool_calls[0].arguments["city"]
    assert second.usage.cached_tokens >= first.usage.prompt_tokens


def test_a_strict_call_is_enforced_once_the_model_opens_it(checkpoint):
    schema = {"type": "object", "properties": {"kind": {"enum": ["cat", "dog"]}}}
    function = {"name": "feed", "parameters": schema | {"required": ["kind"]}}
    wanted = 'Sure.<tool_call>\n{"name": "feed", "arguments": {"kind": 7}}\n</tool_call>'
    with mlxrt.load(checkpoint()) as model:

        def kind(strict):
            script = iter(model.encode(wanted))

            def follow_the_script(logits, _):
                token = next(script, tiny.TURN_END)
                return token if logits[token] > -1e30 else int(logits.argmax())

            tools = [{"type": "function", "function": function | {"strict": strict}}]
            options = {"sampler": follow_the_script, "parallel_tool_calls": False}
            reply = model.generate("Go.", tools=tools, max_tokens=200, **options)
            assert reply.text == "Sure."
            return reply.tool_calls[0].arguments["kind"]

        assert kind(False) == 7 and kind(True) in ("cat", "dog")
