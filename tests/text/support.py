"""Small tokenizers, sample tools, and a way to read a whole reply."""

import functools
import importlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from mlx_lm import tokenizer_utils
from mlx_lm.chat_templates import deepseek_v32
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mlxrt.text.codec import Codec
from mlxrt.text.replies.reader import ReplyReader

LIMIT = 1_000_000
MARKER = re.compile(
    r'<\|"\|>|<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|\w+_of_\w+|assistant)>"
)
# In a tokenizer but not in its template.
UNWRITTEN = ["<|constrain|>", "<|python_tag|>"]

# The template that each call format is tested with. mlx-lm has DeepSeek V3.2's, in Python.
FORMATS = [
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "llama3_1", "mistral_medium_3_5"),
    *("gemma4", "gemma4_v10", "glm4moe", "glm4_7", "deepseekv3_v2", "deepseekv3_v5"),
    *("deepseek_v32", "deepseekv4_1_flash", "gptoss", "muse_spark"),
]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, arguments, call_id="call_1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


STRING = {"type": "string"}
TOOLS = [
    tool(
        "edit",
        ["code"],
        code=STRING,
        count={"type": "integer"},
        digits=STRING,
        flag={"type": "boolean"},
        nested={"type": "object"},
        word=STRING,
    ),
    tool("clock"),
]
ARGUMENTS = {
    "code": '    if a < b:\n\treturn {"é": "😀\\n"}\n\n',
    "count": -3,
    "digits": "123",
    "flag": False,
    "nested": {"empty": {}, "list": [1.5, None, True, "x, y: }"]},
    "word": "null",
}


def codec_for(template, markers="special", config=None, generation_config=None):
    """A byte-level tokenizer with no merges, whose added tokens are the template's markers."""
    python = deepseek_v32.apply_chat_template if template == "deepseek_v32" else None
    source = Path(deepseek_v32.__file__).read_text(encoding="utf-8") if python else template
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if markers != "plain":
        found = sorted({*MARKER.findall(source), *UNWRITTEN})
        special = markers == "special"
        backend.add_tokens([AddedToken(one, special=special, normalized=False) for one in found])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=None if python else template,
    )
    parsing = {}
    if name := tokenizer_utils._infer_tool_parser(tokenizer):
        module = importlib.import_module(f"mlx_lm.tool_parsers.{name}")
        parsing = {
            "tool_parser": module.parse_tool_call,
            "tool_call_start": module.tool_call_start,
            "tool_call_end": module.tool_call_end,
        }
    wrapper = tokenizer_utils.TokenizerWrapper(tokenizer, chat_template=python, **parsing)
    return Codec(wrapper, config or {}, generation_config or {})


@functools.cache
def real_codec(repository):
    folder = snapshot_download(repository, allow_patterns=["token*", "*.txt", "*config.json"])
    return Codec(tokenizer_utils.load(Path(folder)), {}, {})


def rendered(codec, messages, **options):
    return codec.decode(codec.prompt(messages, limit=LIMIT, **options).tokens)


class Read(NamedTuple):
    text: str
    reasoning: str = ""
    calls: tuple = ()
    stopped: str | None = None


def read(prompt, pieces, *, cut=False, stop=(), constrained=False):
    """Read a reply whose tokens spell `pieces`. A string is taken a character at a time."""
    reader = ReplyReader(lambda i: pieces[i].encode(), prompt.layout, stop, constrained)
    return drain(reader, range(len(pieces)), cut)


def drain(reader, tokens, cut=False):
    """Join the deltas as a client would, and check that they agree with the complete calls."""
    deltas = [*map(reader.feed, tokens), reader.finish(cut)]
    streamed = []
    for part in (part for delta in deltas for part in delta.tool_calls):
        if part.id is not None:
            streamed.append([part.id, part.name, ""])
        assert part.index == len(streamed) - 1 and (part.id is None) == (part.name is None)
        streamed[-1][2] += part.arguments
    complete = [entry for entry in streamed if is_json(entry[2])]
    assert complete == [[c.id, c.name, c.arguments_json] for c in reader.tool_calls]
    assert all(json.loads(c.arguments_json) == c.arguments for c in reader.tool_calls)
    return Read(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple((c.name, c.arguments) for c in reader.tool_calls),
        reader.stopped,
    )


def read_every_split(prompt, text, **options):
    """What the reply reads as, having checked that no way of splitting it reads differently."""
    whole = read(prompt, [text], **options)
    assert read(prompt, text, **options) == whole
    for at in range(1, len(text)):
        assert read(prompt, [text[:at], text[at:]], **options) == whole, at
    return whole


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def as_the_model_writes(codec, name, calls, reasoning=None):
    """A prompt, and a reply to it with these calls, cut from the template's own rendering."""
    question = [says("user", "Go.")]
    options = {"reasoning": True} if reasoning else {"reasoning": False}
    prompt = codec.prompt(question, limit=LIMIT, tools=TOOLS, **options)
    spell = json.dumps if name.startswith(("deepseekv3", "deepseek_v32")) else dict
    reply = says("assistant", "", tool_calls=[call(n, spell(a)) for n, a in calls])
    render = codec.hf_tokenizer.apply_chat_template
    if name == "deepseek_v32":
        render = functools.partial(deepseek_v32.apply_chat_template, enable_thinking=False)
    whole = render(
        [*question, reply], tools=TOOLS, **({} if "v32" in name else {"tokenize": False})
    )
    text = whole.partition("Go.")[2]
    start = min(text.index(s) for s in prompt.layout.calls.starts if s in text)
    tokens = codec.encode(text[start:])
    ends = codec.end_tokens | {*codec.encode("<｜end▁of▁sentence｜>")[:1]} - set(range(256))
    length = next((i for i, token in enumerate(tokens) if token in ends), len(tokens))
    return prompt, codec.decode(tokens[:length])
