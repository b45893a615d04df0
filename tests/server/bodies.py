"""Made-up request bodies, for the tests and for tools/fuzz.py."""

import copy
import json

from tests.server import steering, wire

ODD = [None, True, -1, 0, 2**70, -(2**70), 1e308, 5e-324, "", "\0", "<|im_end|>", [], [[]], {}]
WORDS = ["a", "text", "function", "image", "user", "tool", "auto", "json", "high", "5m", "1", "{"]


def invent(schema, root, rng, depth=0):
    """A value that follows the schema, except where chance says otherwise."""
    if rng.random() < 0.04 or depth > 8:
        return rng.choice(ODD)
    if "$ref" in schema:
        return invent(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng, depth)
    if "anyOf" in schema:
        return invent(rng.choice(schema["anyOf"]), root, rng, depth)
    if choices := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return rng.choice(choices)
    if "properties" in schema:
        return {
            name: invent(field, root, rng, depth + 1)
            for name, field in schema["properties"].items()
            if name in schema.get("required", ()) or rng.random() < 0.6
        }
    if schema.get("type") == "array":
        return [invent(schema["items"], root, rng, depth + 1) for _ in range(rng.randrange(3))]
    samples = {
        "object": [steering.PET, {}, {"1": 2}, {"type": 5}, {"$ref": "#"}, {"messages": 1}],
        "integer": [0, 1, 2, 3, -1, 600, 2**70],
        "number": [0, 0.5, 1, 2, -1, 1e308, 5e-324],
        "boolean": [True, False],
        "string": WORDS,
    }
    return rng.choice(samples.get(schema.get("type"), ODD))


def kept_short(request, schema):
    """A random model never ends a reply by itself."""
    if request.get("options") is None or isinstance(request["options"], dict):
        request["options"] = (request.get("options") or {}) | {"num_predict": 2}
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if request.get(name) in (None, -1, 600, 2**70):
            request[name] = 2
    return {name: value for name, value in request.items() if name in schema["properties"]}


def mutated(value, rng):
    """A copy in which one value, at any depth, is dropped, doubled, wrapped or replaced."""
    places = []

    def walk(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                walk(parent[key])

    walk(value := json.loads(json.dumps(value)))
    (parent, key), (other, other_key) = rng.choices(places, k=2)
    old, odd = parent[key], rng.choice([*ODD, *WORDS])
    parent[key] = copy.deepcopy(rng.choice([odd, odd, [old], [old, old], other[other_key]]))
    if rng.random() < 0.2:
        del parent[key]
    return value


def tool_loop(path):
    """A good request from an agent: a system prompt, tools, thinking, a call and its result."""
    ask, pet = {"role": "user", "content": "feed it"}, {"kind": "cat", "tame": True}
    text = [{"type": "text", "text": "fed"}]
    if path == wire.RESPONSES:
        return {
            "instructions": "be brief",
            "tools": [{"type": "function", "strict": True, **steering.FEED}],
            "input": [
                ask,
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
                {"type": "function_call", "call_id": "c", "name": "feed", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": text},
            ],
        }
    if path == wire.MESSAGES:
        call = {"type": "tool_use", "id": "c", "name": "feed", "input": pet}
        result = {"type": "tool_result", "tool_use_id": "c", "content": text}
        return {
            "system": text,
            "tools": [{"name": "feed", "input_schema": steering.PET}],
            "tool_choice": {"type": "any"},
            "messages": [
                ask,
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, call]},
                {"role": "user", "content": [result]},
            ],
        }
    call = {"id": "c", "function": {"name": "feed", "arguments": pet}}
    return {
        "tools": [{"type": "function", "function": steering.FEED | {"strict": True}}],
        "messages": [
            {"role": "system", "content": "be brief"},
            ask,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "fed"},
        ],
    }
