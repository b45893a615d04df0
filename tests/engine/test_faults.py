import threading

import mlx.core as mx
import pytest

import mlxrt
from tests.engine.support import (
    GREEDY,
    KINDS,
    METAL_ERRORS,
    RECURRENT,
    around_passes,
    engine_of,
    greedy,
    held_engine,
    ids,
    settled,
    solo,
)

POISON = 0  # in no other prompt, and never generated
PROMPTS = [ids(seed, 8 + 20 * seed) for seed in range(3)]


def while_building(run, segments, tokens, taps):
    run(segments, tokens, taps)
    raise RuntimeError("injected")


def panic(run, segments, tokens, taps):
    raise BaseException("injected")  # as Rust libraries do


def inside_eval(run, segments, tokens, taps):
    """Feed tokens that depend on an op which fails only when it is evaluated."""
    singular = mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu)
    return run(segments, mx.depends(tokens + 1, singular) % 400, taps)


@pytest.mark.parametrize("fault", [while_building, inside_eval])
@pytest.mark.parametrize("architecture", KINDS)
def test_only_the_request_that_causes_a_fault_fails(
    load, checkpoint, architecture, fault, monkeypatch
):
    folder = checkpoint(architecture)
    model = load(folder, prefill_chunk=16)

    def poisoned(run, segments, tokens, taps):
        return (
            fault(run, segments, tokens, taps)
            if POISON in tokens.tolist()
            else run(segments, tokens, taps)
        )

    around_passes(model, monkeypatch, poisoned)
    with held_engine():
        streams = [model.stream(prompt, **greedy(40)) for prompt in PROMPTS]
        in_prefill = model.stream([*ids(7, 70), POISON, 5], **greedy(5))
        in_decode = model.stream(ids(8, 9), **greedy(9, logit_bias={POISON: 100}))
    for culprit in (in_prefill, in_decode):
        with pytest.raises(mlxrt.GenerationError, match=r"injected|LU factorization"):
            culprit.result()
    assert [s.result().tokens for s in streams] == [solo(folder, p, 40) for p in PROMPTS]
    assert model.generate([5, 6], **greedy(3)).tokens == solo(folder, [5, 6], 3)
    assert settled(model).kv_bytes == 0


@pytest.mark.usefixtures("device_settings")
@pytest.mark.parametrize("failing_pass", [1, 2, 20, 40])
@pytest.mark.parametrize("fault", [while_building, inside_eval])
def test_a_passing_fault_harms_nobody(load, checkpoint, monkeypatch, fault, failing_pass):
    model, passes = load(checkpoint()), []

    def once(run, *arguments):
        passes.append(1)
        return fault(run, *arguments) if len(passes) == failing_pass else run(*arguments)

    around_passes(model, monkeypatch, once)
    expected = [solo(checkpoint(), prompt, 40) for prompt in PROMPTS]
    for _ in range(2):  # the second time from the prefix cache, which must not be poisoned
        assert [r.tokens for r in model.generate_many(PROMPTS, **greedy(40))] == expected
    assert model.stats().faults == 1


@pytest.mark.parametrize("fault", [while_building, inside_eval, panic])
def test_a_fault_is_never_taken_for_another_models(load, checkpoint, monkeypatch, fault):
    faulty, healthy, passes = load(checkpoint()), load(checkpoint(seed=1)), []

    def once(run, *arguments):
        passes.append(1)
        return fault(run, *arguments) if len(passes) == 5 else run(*arguments)

    around_passes(faulty, monkeypatch, once)
    with held_engine():
        streams = [model.stream(PROMPTS[0], **greedy(20)) for model in (faulty, healthy)]
    assert streams[0].result().tokens == solo(checkpoint(), PROMPTS[0], 20)
    assert streams[1].result().tokens == solo(checkpoint(seed=1), PROMPTS[0], 20)
    assert (faulty.stats().faults, healthy.stats().faults) == (1, 0)


@pytest.mark.parametrize("fault", [while_building, inside_eval])
def test_a_callers_sessions_are_rebuilt_from_their_tokens(model, checkpoint, monkeypatch, fault):
    passes = []

    def once(run, *arguments):
        passes.append(1)
        return fault(run, *arguments) if len(passes) in (1, 5) else run(*arguments)

    around_passes(model, monkeypatch, once)
    sessions = [model.session() for _ in PROMPTS]
    model.prefill(dict(zip(sessions, PROMPTS, strict=True)))
    for _ in range(6):
        model.decode([mlxrt.DecodeInput(s, s.pending.token, GREEDY) for s in sessions])
    assert [s.tokens for s in sessions] == [p + solo(checkpoint(), p, 6) for p in PROMPTS]
    assert model.stats().faults == 2


def test_a_fault_while_a_request_starts_harms_nobody(model, checkpoint, monkeypatch):
    model.generate(ids(1, 90), **greedy(30))
    monkeypatch.setattr(engine_of(model).store, "fork", lambda *_: 1 // 0)
    reply = model.generate(ids(1, 60), **greedy(4))
    assert (reply.tokens, model.stats().faults) == (solo(checkpoint(), ids(1, 60), 4), 1)
    assert settled(model).kv_bytes == 0


def test_nan_logits_fail_that_request_alone(load, checkpoint, tmp_path):
    folder = tmp_path / "nan"
    folder.mkdir()
    source = checkpoint(tie_word_embeddings=False)
    for file in source.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    weights = mx.load(str(source / "model.safetensors"))
    weights["model.embed_tokens.weight"][POISON] = mx.nan
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    model = load(folder)
    with held_engine():
        streams = [model.stream(prompt, **greedy(40)) for prompt in PROMPTS]
        culprit = model.stream(ids(8, 9), **greedy(9, logit_bias={POISON: 100}))
    with pytest.raises(mlxrt.GenerationError, match="NaN"):
        culprit.result()
    late = model.generate(ids(9, 5), **greedy(9))  # into the slot that held the NaN
    assert late.tokens == solo(source, ids(9, 5), 9)
    assert [s.result().tokens for s in streams] == [solo(source, p, 40) for p in PROMPTS]
    assert model.stats().faults == 0


@pytest.mark.usefixtures("device_settings")
@pytest.mark.parametrize("kind", ["timeout", "interactivity"])
def test_after_a_time_out_the_chunks_are_smaller(load, checkpoint, monkeypatch, kind):
    model = load(checkpoint(), prefill_chunk=1024)

    def slow_gpu(run, segments, tokens, taps):
        if len(tokens) > 20:
            raise RuntimeError(METAL_ERRORS[kind])
        return run(segments, tokens, taps)

    around_passes(model, monkeypatch, slow_gpu)
    prompts = [ids(1, 700), ids(2, 9)]
    replies = model.generate_many(prompts, **greedy(5))
    assert [reply.tokens for reply in replies] == [solo(checkpoint(), p, 5) for p in prompts]


def test_when_the_gpu_is_out_of_memory_the_caches_go(load, checkpoint, monkeypatch):
    model = load(checkpoint(), memory_limit=1 << 30)
    model.generate(ids(1, 300), **greedy(1))
    engine = engine_of(model)

    def full_gpu(run, *arguments):
        if engine.prefix_cache.nbytes:
            raise RuntimeError(METAL_ERRORS["memory"])
        return run(*arguments)

    around_passes(model, monkeypatch, full_gpu)
    assert model.generate(PROMPTS[2], **greedy(9)).tokens == solo(checkpoint(), PROMPTS[2], 9)
    stats = model.stats()
    assert (stats.faults, stats.memory_pressure) == (1, "warning")
    assert stats.memory_target < stats.memory_limit


@pytest.mark.parametrize("kind", ["memory", "timeout", "ignored"])
def test_a_gpu_that_keeps_failing_ends_in_an_error(load, checkpoint, monkeypatch, kind):
    model = load(checkpoint(), memory_limit=1 << 30)

    def broken(*_):
        raise RuntimeError(METAL_ERRORS[kind])

    around_passes(model, monkeypatch, broken)
    with pytest.raises(mlxrt.EngineFailure if kind == "ignored" else mlxrt.GenerationError):
        model.generate("hello")
    assert (model.stats().failure is not None) == (kind == "ignored")


def test_an_engine_that_cannot_go_on_tells_everybody(model, monkeypatch):
    def dead(*_):
        raise mlxrt.EngineFailure("rank 1 is gone")

    around_passes(model, monkeypatch, dead)
    for _ in range(2):
        with pytest.raises(mlxrt.EngineFailure, match="rank 1"):
            model.generate("hello")
    assert "rank 1" in model.stats().failure


@pytest.mark.parametrize("late_step", ["snapshot", "shrink"])
def test_a_fault_after_a_sessions_pass_does_not_feed_its_tokens_twice(
    load, checkpoint, monkeypatch, late_step
):
    folder = checkpoint(RECURRENT)
    model = load(folder)
    store = engine_of(model).store
    idle, session = model.session(), model.session()
    model.prefill({idle: [5, 6]})

    def once(*_):
        monkeypatch.undo()
        raise RuntimeError("injected")

    monkeypatch.setattr(store, late_step, once)
    model.prefill({session: PROMPTS[0]})
    drawn = [
        model.decode([mlxrt.DecodeInput(session, session.tokens[-1], GREEDY)]) for _ in range(9)
    ]
    assert [token for [token] in drawn] == solo(folder, PROMPTS[0], 9) == session.tokens[8:]
    assert model.stats().faults == 1


class Nameless:
    @property
    def identity(self):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("injected")

    def __call__(self, logits, tokens):
        return 5


def interrupted(logits, tokens):
    raise KeyboardInterrupt


@pytest.mark.parametrize("sampler", [Nameless(), interrupted])
def test_users_code_cannot_leave_a_request_unanswered(model, checkpoint, sampler):
    stream = model.stream([5, 6], sampler=sampler)
    assert stream._mailbox.ended.wait(10)
    with pytest.raises(mlxrt.GenerationError):
        stream.result()
    assert model.generate([5, 6], **greedy(3)).tokens == solo(checkpoint(), [5, 6], 3)
