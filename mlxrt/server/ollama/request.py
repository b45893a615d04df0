"""Ollama's chat and generate requests, as jobs."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from mlxrt.api.backend import AnyPrompt, Resumed
from mlxrt.sampling.host import Mirostat
from mlxrt.server import durations, history
from mlxrt.server.dialects import common
from mlxrt.server.job import Generation
from mlxrt.server.parsing import Body, Many, Messages, Schema, Stops, Tools, TopCount, Unsupported
from mlxrt.server.refusal import Json, Refusal

_REPEAT_LAST_N = 64  # Ollama's default


class OllamaOptions(common.Settings):
    model_config = ConfigDict(extra="allow")

    num_predict: int = -1
    stop: Stops | None = None
    mirostat: Literal[0, 2] = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1

    unsupported: ClassVar[Unsupported] = {"tfs_z": (1,)}

    @classmethod
    def relevant(cls, given: Json) -> Json:
        """Ollama reads every number as a float, so its clients may write 40.0 for 40."""
        floats = {name: value for name, value in given.items() if isinstance(value, float)}
        whole = {name: int(value) for name, value in floats.items() if value.is_integer()}
        if "repeat_penalty" in given and "repetition_context_size" not in given:
            given = {"repeat_last_n": _REPEAT_LAST_N} | given
        return super().relevant(given | whole)

    def settings(self) -> Json:
        options = super().settings() | {
            "max_tokens": self.num_predict if self.num_predict > 0 else None,
            "stop": [stop for stop in self.stop or () if stop] or None,
        }
        if self.mirostat:
            options["sampler"] = Mirostat(self.mirostat_tau, self.mirostat_eta)
        return options


# Ollama itself passes over a setting in the wrong place, and its clients rely on that.
_SETTINGS = {
    *OllamaOptions.model_fields,
    *common.Settings.unsupported,
    *common.SPELLINGS,
    *("num_ctx", "num_keep", "penalize_newline", "shift", "truncate"),
}


class NamedModel(Body):
    model: str = ""
    name: str = ""  # the older spelling

    @property
    def wanted(self) -> str:
        return self.model or self.name


class KeepAlive(Body):
    keep_alive: Annotated[float | str, AfterValidator(durations.seconds)] | None = None

    @property
    def keep_seconds(self) -> float | None:
        return None if self.keep_alive is None else float(self.keep_alive)


class OllamaRequest(KeepAlive):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = True
    options: OllamaOptions = OllamaOptions()
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: TopCount | None = None

    def job_for(self, prompt: AnyPrompt, extra: Json, ignored: tuple[str, ...] = ()) -> Generation:
        options = self.options.settings() | {
            "schema": common.ANY_OBJECT if self.format == "json" else self.format or None,
            "strict_schema": False,
            "reasoning": self.think,
            "logprobs": common.logprob_option(self.logprobs, self.top_logprobs),
        }
        read = {name for name, own in common.SPELLINGS.items() if own in OllamaOptions.model_fields}
        unread = {*(self.model_extra or ()), *(set(self.options.model_extra or ()) - read)}
        return Generation(
            self.model,
            [prompt],
            options | extra,
            self.stream,
            keep_alive=self.keep_seconds,
            ignored=(*sorted(unread & _SETTINGS), *ignored),
            truncates=self.truncate,
        )


class Message(Body):
    role: str
    content: str = ""
    thinking: str | None = None
    images: Many[common.Image] | None = None
    tool_calls: Many[common.Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def message(self) -> Json:
        optional = {
            "name": self.tool_name,
            "reasoning_content": self.thinking,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [call.call() for call in self.tool_calls or ()],
        }
        message = {"role": self.role.lower(), "content": _content(self.content, self.images)}
        return message | {key: value for key, value in optional.items() if value}


def _content(text: str, images: list[str] | None) -> str | list[Json]:
    return [*map(common.image_part, images), common.text_part(text)] if images else text


def _with_base64(message: Json) -> object:
    """An earlier message whose images are not base64 gets empty ones, which no model can read."""
    if not isinstance(images := message.get("images"), list):
        return message
    try:
        return Message.model_validate(message)
    except ValidationError:
        return message | {"images": [""] * len(images)}


class OllamaChatRequest(OllamaRequest):
    messages: Messages[Message] = Field(default_factory=list)
    tools: Tools[common.FunctionTool] | None = None

    @classmethod
    def relevant(cls, given: Json) -> Json:
        return given | {"messages": history.map_earlier(given.get("messages", []), _with_base64)}

    def job(self) -> Generation:
        messages = [each.message() for each in self.messages]
        extra = common.tool_options([tool.function.tool() for tool in self.tools or ()], None, None)
        if messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            extra["continue_final_message"] = True
        return self.job_for(messages, extra)


class GenerateRequest(OllamaRequest):
    prompt: str = ""
    system: str = ""
    images: Many[common.Image] | None = None
    raw: bool = False
    suffix: str = ""
    context: Many[int] | None = None

    unsupported: ClassVar[Unsupported] = {"template": ("",)}

    def job(self) -> Generation:
        if self.raw and (self.system or self.images or self.context):
            message = "skips the template, so it cannot take system, images or context"
            raise Refusal(message, field="raw")
        if self.raw:
            return self.job_for(self.prompt, {"raw": True}, common.sent(suffix=self.suffix))
        if self.suffix:
            unused = common.sent(context=self.context, images=self.images, system=self.system)
            return self.job_for(self.prompt, {"raw": True, "suffix": self.suffix}, unused)
        return self.job_for(self.turn(self.images), {})

    def turn(self, images: list[str] | None) -> AnyPrompt:
        system: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*system, {"role": "user", "content": _content(self.prompt, images)}]
        # A model without a template can take plain text too.
        prompt = messages if self.system or self.images else self.prompt
        return Resumed(self.context, prompt, self.truncate) if self.context else prompt
