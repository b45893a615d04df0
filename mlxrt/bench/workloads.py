"""Every workload: its jobs, who runs them, and which figures are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

from mlxrt.bench import adapters, agents, check, tuning
from mlxrt.bench.figures import (
    ALONE,
    COLD,
    COMPUTED,
    DECODE,
    FIRST_TOKEN,
    GROWTH,
    KV,
    MEAN_WAIT,
    OPS,
    PAUSE,
    PYTHON,
    TOTAL,
    Figure,
)
from mlxrt.bench.jobs import BenchRequest, Run, Side
from mlxrt.bench.peer import PEER_CHUNK
from mlxrt.bench.prompts import Prompts
from mlxrt.bench.rig import Rig
from mlxrt.checkpoints import heads
from mlxrt.errors import InvalidArgument
from mlxrt.system import device

Sides = dict[str, Side]  # by label; the first is compared with each of the others


@dataclass(frozen=True)
class Workload:
    name: str
    about: str
    jobs: Callable[[Prompts], list[BenchRequest]]
    sides: Callable[[Rig], Sides]
    figures: tuple[Figure, ...] = (DECODE,)
    warm_up: Callable[[Prompts], list[BenchRequest]] | None = None  # if `jobs` take long


def _stream(rig: Rig, speculation: str = "off", prefill_chunk: int | None = None) -> Sides:
    ours = rig.ours(speculation, prefill_chunk=prefill_chunk)
    return {"mlxrt": ours.streams, "mlx-lm": rig.peer().stream}


def _batch(rig: Rig, cached: bool = False) -> Sides:
    return {"mlxrt": rig.ours().streams, "mlx-lm": partial(rig.peer().batch, cached=cached)}


def _with_small_chunk(ours: Side, theirs: Callable[..., None]) -> Sides:
    small = partial(theirs, prefill_step_size=64)
    return {"mlxrt": ours, "mlx-lm": theirs, "mlx-lm, chunk 64": small}


def _offline(rig: Rig) -> Sides:
    return _with_small_chunk(rig.ours().batch, rig.peer().batch)


def _cached(rig: Rig) -> Sides:
    return _with_small_chunk(rig.ours().streams, partial(rig.peer().batch, cached=True))


def _fan_out(rig: Rig) -> Sides:
    return {
        "mlxrt, sharing": rig.ours().streams,
        "mlx-lm": partial(rig.peer().batch, cached=True),
        "mlxrt, copying": rig.ours(share_prefixes=False).streams,
    }


def _score(rig: Rig) -> Sides:
    return {"mlxrt": rig.ours().score, "mlx-lm, a prefill each": rig.peer().score}


def _steps(rig: Rig) -> Sides:
    return {"mlxrt": rig.ours(prefill_chunk=PEER_CHUNK).steps, "mlx-lm": rig.peer().steps}


def _with_options(side: Side, **options: str) -> Side:
    """`side`, with these options in place of each job's own."""

    def changed(run: Run) -> None:
        run.jobs = [replace(job, options=options) for job in run.jobs]
        side(run)

    return changed


def _continuing(side: Side, context: list[int]) -> Side:
    """`side`, with each round's job as the next turn of one conversation."""

    def turn(run: Run) -> None:
        nonlocal context
        run.jobs = [replace(job, prompt=context + job.prompt) for job in run.jobs]
        side(run)
        context = run.traces[0].prompt + run.traces[0].tokens

    return turn


def _long(rig: Rig, kv_bits: int | None = None) -> Sides:
    """Such a prompt takes minutes, so only the warm-up round prefills it."""
    peer = rig.peer(kv_bits)
    length = rig.long_context(kv_bits)
    context = rig.prompts.ids(length)
    return {
        "mlxrt": _continuing(rig.ours(kv_bits=kv_bits).streams, context),
        f"mlx-lm, at {length:,} tokens": _continuing(peer.conversation(), context),
    }


def _schema(rig: Rig) -> Sides:
    unconstrained = _with_options(rig.ours().streams)
    return {"schema": rig.ours().streams, "unconstrained": unconstrained}


def _adapters(rig: Rig) -> Sides:
    adapted = rig.adapted()

    def mixed(run: Run) -> None:
        names = zip(run.jobs, cycle([*adapters.RANKS, None]))
        run.jobs = [replace(job, options={"adapter": name}) for job, name in names]
        adapted.streams(run)

    return {"two adapters and the base": mixed, "the base": rig.ours().streams}


def _speculation(rig: Rig) -> Sides:
    return {"speculation auto": rig.ours("auto").streams, "speculation off": rig.ours().streams}


def _draft_model(rig: Rig) -> Sides:
    assert rig.draft
    ours = rig.ours("auto", draft_model=rig.draft.path)
    peer = rig.peer()
    sides: Sides = {"mlxrt": ours.streams, "mlx-lm": peer.stream}
    strategy = "trained" if heads.given(rig.draft) else "draft-model"
    if strategy == "draft-model":  # mlx-lm runs no trained heads
        sides["mlx-lm, same draft model"] = partial(peer.stream, draft=rig.load(rig.draft).module)
    return sides | {"mlxrt, always drafting": _with_options(ours.streams, speculation=strategy)}


def _overlap(rig: Rig) -> Sides:
    """This device's default goes first."""
    order = (False, True) if device.has_cpu_settings() else (True, False)
    return {f"overlap {'on' if on else 'off'}": rig.ours(overlap=on).streams for on in order}


def _compile(rig: Rig) -> Sides:
    return {"compiled": rig.ours().streams, "not compiled": rig.ours(compile=False).streams}


def _http(rig: Rig) -> Sides:
    return {"mlxrt serve": rig.our_server(), "in process": rig.ours().streams}


def _servers(rig: Rig) -> Sides:
    return {"mlxrt serve": rig.our_server(), **rig.their_server()}


def _even(rows: int, count: int, length: int = 8) -> Callable[[Prompts], list[BenchRequest]]:
    return lambda prompts: prompts.even(rows, count, length)


# A run that is short of time leaves out the last ones.
# fmt: off
WORKLOADS = {each.name: each for each in [
    Workload("stream", "one stream of prose", lambda p: p.prose(1, 64), _stream),
    Workload("rows-8", "8 even rows, greedy", _even(8, 40), _batch),
    Workload("rows-32", "32 even rows, greedy", _even(32, 32), _batch),
    Workload("survivor", "a stream that outlives 31 others", Prompts.survivor, _batch, (ALONE,)),
    Workload("sampled", "8 rows, each with its own sampling settings", Prompts.sampled, _batch),
    Workload("ragged", "8 prompts of 16 to 768 tokens", Prompts.ragged, _offline, (TOTAL,)),
    Workload("prefill", "one prompt of 1,024 tokens, in one chunk", _even(1, 1, 1024),
             partial(_stream, prefill_chunk=PEER_CHUNK), (FIRST_TOKEN,)),
    Workload("long", "turns on a context of up to 32,000 tokens", _even(1, 48, 64), _long,
             (COLD, FIRST_TOKEN, DECODE)),
    Workload("long-kv8", "the same, with 8-bit KV", _even(1, 48, 64), partial(_long, kv_bits=8),
             (COLD, FIRST_TOKEN, DECODE)),
    Workload("shared-prefix", "8 cold requests that share 400 tokens", Prompts.shared_prefix,
             _cached, (TOTAL,)),
    Workload("busy", "a short chat behind four 450-token prompts, and a stream meanwhile",
             Prompts.busy, _cached, (FIRST_TOKEN, PAUSE)),
    Workload("fan-out", "8 branches of one 4,000-token prompt, 128 tokens each", Prompts.fan_out,
             _fan_out, (DECODE, KV), warm_up=lambda p: p.fan_out(1100, 4)),
    Workload("score", "4 options' log-probabilities after a 500-token question", Prompts.options,
             _score, (TOTAL,)),
    Workload("schema", "8 rows under a JSON Schema", Prompts.records, _schema),
    Workload("adapters", "8 rows, with ranks 8 and 16 on attention", _even(8, 40), _adapters),
    Workload("speculate-edit", "a small edit to a function", Prompts.edit,
             partial(_stream, speculation="auto")),
    Workload("speculate-extract", "extraction under a JSON Schema", Prompts.extraction,
             partial(_stream, speculation="auto")),
    Workload("speculate-prose", "one stream of prose", lambda p: p.prose(1, 96), _speculation),
    Workload("speculate-8", "8 rows of prose", lambda p: p.prose(8, 40), _speculation),
    Workload("draft-model", "one stream of prose (needs --draft-model)", lambda p: p.prose(1, 64),
             _draft_model),
    Workload("step-1", "the cost of a step at 1 row", _even(1, 32), _steps, (OPS, PYTHON)),
    Workload("step-8", "the cost of a step at 8 rows", _even(8, 20), _steps, (OPS, PYTHON)),
    Workload("step-32", "the cost of a step at 32 rows", _even(32, 20), _steps, (OPS, PYTHON)),
    Workload("overlap-1", "overlapped steps at 1 row", _even(1, 48), _overlap),
    Workload("overlap-8", "overlapped steps at 8 rows", _even(8, 24, 32), _overlap),
    Workload("compile", "compiled steps at 1 row", _even(1, 48), _compile),
    Workload("experts", "one stream of prose, with experts read from disk",
             lambda p: p.prose(1, 64), Rig.streamed, (FIRST_TOKEN, DECODE)),
    Workload("http", "8 streams over HTTP and in process", Prompts.chats, _http, (TOTAL,)),
    Workload("server", "8 greedy requests to each server", Prompts.chats, _servers, (TOTAL,)),
    Workload("server-seeded", "8 seeded requests to each server",
             lambda p: p.chats(seeded=True), _servers, (TOTAL,)),
    Workload("server-stream", "one stream from each server", lambda p: p.chats(1, 64), _servers),
    Workload("server-8", "8 even rows from each server", lambda p: p.chats(8, 48), _servers),
    Workload("server-prefill", "one prompt of 500 tokens to each server", Prompts.long_message,
             _servers, (FIRST_TOKEN,)),
    Workload("agents", "coding agents, sub-agents and titles, to each server", agents.mix,
             _servers, (TOTAL, MEAN_WAIT, COMPUTED), warm_up=partial(agents.mix, scale=0.05)),
    Workload("embed", "96 uneven texts, with all-MiniLM-L6-v2 whatever the model", Prompts.passages,
             Rig.embedders, (TOTAL,)),
    Workload("start", "from process start to first token", lambda p: p.chats(1, 1), Rig.commands,
             (FIRST_TOKEN,)),
    Workload("growth", "a token's cost after 400 and 4,000 (long: only if named)", _even(1, 4008),
             lambda rig: {"mlxrt": rig.ours().steps}, (GROWTH,), warm_up=_even(1, 8)),
]}
# fmt: on


def select(
    names: Sequence[str], *, draft_model: bool, peer: bool, gguf: bool = False
) -> list[Workload]:
    """The named workloads, or with no names, those that the flags call for."""
    against_server = [name for name, each in WORKLOADS.items() if each.sides is _servers]
    unknown = [name for name in names if name not in (*WORKLOADS, check.NAME, tuning.NAME)]
    if unknown:
        raise InvalidArgument(f"no workload is called {unknown[0]!r}: see `mlxrt bench --list`")
    if not names:
        left_out = {"growth"} if draft_model else {"growth", "draft-model"}
        names = [name for name in WORKLOADS if name not in left_out]
        # The other workloads ask more of a server than a user's may have been started with.
        names = against_server if gguf else ["server", "server-seeded"] if peer else names
    if (peer or gguf) and not set(names) <= set(against_server):
        flag = "--peer" if peer else "--gguf"
        raise InvalidArgument(f"{flag} goes only with {', '.join(against_server)}")
    if draft_model != ("draft-model" in names):
        raise InvalidArgument("--draft-model and the draft-model workload need each other")
    return [WORKLOADS[name] for name in dict.fromkeys(names) if name in WORKLOADS]
