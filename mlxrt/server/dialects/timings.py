"""A reply's speed, in the form that llama-server's clients show."""

from mlxrt.api.reply import Reply
from mlxrt.server.refusal import Json


def timings(reply: Reply) -> Json:
    usage = reply.usage
    timing = reply.timing
    return {
        "cache_n": usage.cached_tokens,
        **_speed("prompt", usage.prompt_tokens - usage.cached_tokens, timing.first_token),
        **_speed("predicted", usage.completion_tokens, timing.total - timing.first_token),
    }


def _speed(stage: str, tokens: int, seconds: float) -> Json:
    milliseconds = max(seconds * 1000, 1e-3)
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": milliseconds,
        f"{stage}_per_token_ms": milliseconds / max(tokens, 1),
        f"{stage}_per_second": 1000 * tokens / milliseconds,
    }
