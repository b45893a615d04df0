"""What the dialects share: generation settings, message parts, tools and logprobs."""

import binascii
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, Field, WithJsonSchema, create_model

from mlxrt.api.options import ROWS
from mlxrt.api.reply import TokenLogprob
from mlxrt.api.sampling import Sampling
from mlxrt.server import history
from mlxrt.server.parsing import Body, Grammar, Limit, Schema, Unsupported
from mlxrt.server.refusal import Json, Refusal

T = TypeVar("T")

ANY_OBJECT = {"type": "object"}
_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in
_SHOWN = ("temperature", "top_k", "top_p", "min_p")
_BASE64_PIECE = 2**20
_WHITESPACE = b" \t\r\n"
# Other servers' names for fields that a request may have.
SPELLINGS = {
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
    **dict.fromkeys(("n_predict", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("thinking_budget", "thinking_budget_tokens"), "reasoning_budget"),
    "thinking_token_budget": "reasoning_budget",
}


def agreed(**spellings: T | None) -> T | None:
    """The value that a request gave under any of a setting's names."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    clashing = [name for name, value in given if value != given[0][1]]
    if clashing:
        raise Refusal(f"disagrees with {given[0][0]}; send only one", field=clashing[0])
    return given[0][1] if given else None


def _decode_image(data: str) -> bytes:
    """Base64, bare or as a data: URL. Nothing that a client names is ever fetched or opened."""
    if data.startswith("data:"):
        data = data.partition(",")[2]
    try:
        encoded = data.encode("ascii").translate(None, _WHITESPACE)
        pieces = range(0, len(encoded), _BASE64_PIECE)  # other threads run between them
        return b"".join(
            binascii.a2b_base64(encoded[start : start + _BASE64_PIECE], strict_mode=True)
            for start in pieces
        )
    except ValueError:
        raise ValueError(
            "should be inline base64 image data; the server fetches no URL and opens no path"
        ) from None


# A string on the wire, and bytes once validated.
Image = Annotated[str, AfterValidator(_decode_image)]
TokenKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$"), WithJsonSchema({"type": "string"})]


if TYPE_CHECKING:
    _TableFields = Body
else:
    _TableFields = create_model(
        "TableFields",
        __base__=Body,
        **{name: (row.type | None, None) for name, row in ROWS.items() if row.option.in_every_api},
    )


class Settings(_TableFields):
    """Fields that mean to `Model.stream` just what they mean on the wire.

    Those that are listed here have a limit or a form of their own in JSON.
    """

    repeat_last_n: Limit | None = None
    logit_bias: Annotated[dict[TokenKey, float], Field(fail_fast=True)] | None = None
    regex: Grammar | None = None
    grammar: Grammar | None = None
    min_exactness: str | None = None
    reasoning_budget: Limit | None = None

    unsupported: ClassVar[Unsupported] = {
        # The library's keywords, which users will try here.
        **dict.fromkeys(ROWS, ()),
        "image_splitting": (True,),
        # Each dialect's own spellings, which mean nothing in the others.
        **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), ()),
        **dict.fromkeys(("num_predict", "options", "format", "system", "instructions"), ()),
        **dict.fromkeys(("response_format", "output_format", "output_config", "text"), ()),
        **dict.fromkeys(("reasoning", "reasoning_effort", "think", "thinking"), ()),
        **dict.fromkeys(("stop", "stop_sequences", "tools", "images"), ([],)),
        **dict.fromkeys(("logprobs", "top_logprobs", "echo", "raw"), (0,)),
        **dict.fromkeys(("n", "best_of", "parallel_tool_calls"), (1,)),
        "continue_final_message": (False,),
        "suffix": ("",),
        "tool_choice": ("auto", "none"),
        # Other servers' extensions.
        **dict.fromkeys(("enable_thinking", "draft_model"), ()),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structured_outputs", "json_schema", "chat_template", "adapters"), ()),
        **dict.fromkeys(("min_tokens", "mirostat", "dry_multiplier", "top_a"), (0,)),
        **dict.fromkeys(("length_penalty", "tfs_z"), (1,)),
        **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids"), ([],)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("truncate_prompt_tokens", "moderation"), ()),
    }

    @classmethod
    def relevant(cls, given: Json) -> Json:
        for other in sorted(given.keys() & SPELLINGS):
            own = SPELLINGS[other]
            if own in cls.model_fields:
                given = given | {own: agreed(**{own: given.get(own), other: given[other]})}
            elif cls.model_config.get("extra") != "allow":  # Ollama's are named as ignored
                raise ValueError(f"`{other}` is not supported on this route; leave it out")
        return given

    def settings(self) -> Json:
        options = {name: getattr(self, name) for name in Settings.model_fields}
        window = options.pop("repeat_last_n")
        if window == 0:
            options["repetition_penalty"] = 1.0
        options["repetition_context_size"] = agreed(
            repetition_context_size=options["repetition_context_size"], repeat_last_n=window or None
        )
        if options["seed"] == -1:  # not None, for which the server's own seed would stand in
            options["seed"] = secrets.randbits(63)
        if self.logit_bias is not None:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return options


class Function(Body):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False

    def tool(self) -> Json:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class Called(Body):
    name: str
    arguments: str | Json = ""


class Call(Body):
    id: str | None = None
    function: Called

    def call(self) -> Json:
        return tool_call(self.id, self.function.name, self.function.arguments)


def function_tool(name: str, about: str | None, parameters: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": about, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def tool_options(
    tools: list[Json], mode: str | None, parallel: bool | None, only: Sequence[str] | None = None
) -> Json:
    """`mode` is "none", "auto" or "required", and `only` names the tools it is confined to."""
    if only is not None:
        offered = {tool["function"]["name"] for tool in tools}
        unknown = [name for name in only if name not in offered]
        if unknown:
            raise Refusal(f"{unknown[0][:200]!r} is not among the tools", field="tool_choice")
        if mode == "required" and len(only) == 1:  # all stay in the prompt, so its prefix is kept
            choice = {"type": "function", "function": {"name": only[0]}}
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
        tools = [tool for tool in tools if tool["function"]["name"] in only]
    if tools:
        return {"tools": tools, "tool_choice": mode, "parallel_tool_calls": parallel}
    if mode == "required":
        raise Refusal("demands a call, but no tool that can be called here", field="tool_choice")
    return {}


def tool_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    if isinstance(arguments, str) and "\\ud" in arguments.lower():  # perhaps half a character
        with suppress(ValueError, RecursionError):
            arguments = json.dumps(history.mended(json.loads(arguments)))
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call | {"id": call_id} if call_id else call


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(image: object) -> Json:
    assert isinstance(image, bytes)  # a string would be opened as a path
    return {"type": "image", "image": image}


def sent(**settings: object) -> tuple[str, ...]:
    """The names of the settings that a request gave, for `Generation.ignored`."""
    return tuple(name for name, given in settings.items() if given)


def shown_sampling(sampling: Sampling) -> Json:
    """The temperature and the cut-offs that are set."""
    given = sampling.given()
    return {name: given[name] for name in _SHOWN if name in given}


def logprob_option(wanted: bool, alternatives: int | None) -> bool | int | None:
    return alternatives or wanted or None


def finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    """The shape that Chat Completions, Responses and Ollama have in common."""
    return [
        _logprob_entry(each) | {"top_logprobs": [_logprob_entry(other) for other in each.top]}
        for each in logprobs
    ]


def _logprob_entry(each: TokenLogprob) -> Json:
    return {"token": each.text, "logprob": finite(each.logprob), "bytes": list(each.bytes)}
