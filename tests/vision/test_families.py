"""Every family gives mlx-vlm's tokens and logits, alone and beside other requests."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.special import log_softmax

import mlxrt
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.forward.packed import pack
from mlxrt.forward.segment import Segment
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import load_weights
from mlxrt.system import tasks
from mlxrt.text.codec import Codec
from mlxrt.vision import tower
from mlxrt.vision.trial import Trial
from tests.engine.support import held_engine
from tests.vision.seeing import REFUSED, Reference, asking, picture

# One family of each kind. tools/sweep.py runs all.
TESTED = [
    *("gemma3", "gemma4", "gemma4_unified", "glm_ocr", "lfm2_vl", "lfm3_vl", "llava", "mistral3"),
    *("qwen2_5_vl", "qwen3_5_moe", "qwen3_vl", "qwen4_moe", "smolvlm"),
]
PROMPTS = [
    [asking("look\n", picture(0), picture(1, (30, 60)), "what is this?")],
    [asking(picture(2, (64, 24)), "\nand this one, is it the sky or the road?")],
    [asking("no picture")],
]


def placed(folder, messages, dtype="float32", splitting=True):
    source = locate(folder)
    weights, vision = tower.attach(source, HeldFiles(source), load_weights(source, dtype=dtype))
    codec = Codec(load_tokenizer(source), source.config, source.generation_config)
    prompts = [vision.place(codec.prompt(m, limit=4096), splitting=splitting) for m in messages]
    return weights, vision, prompts


def assert_same_logprobs(reply, reference, messages, tolerance=2e-4):
    prompt, logits = reference.logits(messages, reply.tokens)
    assert reply.usage.prompt_tokens == len(prompt)
    expected = log_softmax(logits[len(prompt) - 1 : -1], axis=-1)
    assert len(reply.logprobs) == len(expected) > 0
    for step, row in zip(reply.logprobs, expected, strict=True):
        found = [each.logprob for each in step.top]
        np.testing.assert_allclose(found, row[[each.token for each in step.top]], atol=tolerance)


@pytest.mark.parametrize("architecture", TESTED)
def test_replies_in_shared_passes_have_mlx_vlms_logprobs(sighted, architecture, monkeypatch):
    def finish_tasks(resume=tasks.resume_next):
        """Or a reply could be over before the next image is encoded, and share no pass."""
        while tasks.pending():
            resume()

    monkeypatch.setattr(tasks, "resume_next", finish_tasks)
    folder = sighted(architecture)
    with mlxrt.load(folder, prefill_chunk=24) as model:
        assert model.info.vision
        model.count_tokens("?", images=picture(9))  # the family's trial needs the engine
        with held_engine():
            streams = [model.stream(p, max_tokens=6, temperature=0, logprobs=20) for p in PROMPTS]
        replies = [stream.result() for stream in streams]
        assert any(step.decode_rows and step.prefill_tokens for step in model.stats().recent)
    reference = Reference(folder)
    for reply, messages in zip(replies, PROMPTS, strict=True):
        assert_same_logprobs(reply, reference, messages)


@pytest.mark.parametrize("architecture", REFUSED)
def test_a_family_that_needs_more_is_refused_and_still_serves_text(sighted, architecture):
    with mlxrt.load(sighted(architecture)) as model:
        with pytest.raises(mlxrt.ImageError, match="on text only"):
            model.generate(PROMPTS[1], max_tokens=1)
        assert model.generate(PROMPTS[2], max_tokens=1).tokens


def test_the_verdict_is_remembered(sighted, monkeypatch):
    for _ in range(2):
        with mlxrt.load(sighted("llava")) as model:
            assert model.generate(PROMPTS[1], max_tokens=1).tokens
        monkeypatch.setattr(Trial, "_judge", lambda *_: pytest.fail("it was checked again"))


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_vl"])
def test_one_pass_over_three_prompts_gives_all_of_mlx_vlms_logits(sighted, architecture):
    weights, _vision, prompts = placed(sighted(architecture), PROMPTS)
    packed = pack(weights.module, fingerprint=None)
    packed.store.limit = 1 << 30
    segments = [
        Segment(
            packed.store.new(), len(p.tokens), len(p.tokens), spans=[i.span() for i in mm_items]
        )
        for p, mm_items in prompts
    ]
    tokens = [token for prompt, _ in prompts for token in prompt.tokens]
    logits = packed.run(segments, mx.array(tokens)).logits

    expected = list(map(Reference(sighted(architecture)).logits, PROMPTS))
    assert packed.tier == "routed"
    assert tokens == [token for prompt, _ in expected for token in prompt]
    np.testing.assert_allclose(logits, np.concatenate([rows for _, rows in expected]), atol=2e-4)


def test_large_gemma4_sees_ahead_in_its_sliding_layers_only(sighted, monkeypatch):
    from mlx_vlm.models.gemma4.language import Gemma4TextModel

    # Here mlx-vlm departs from transformers, which keeps the full layers causal.
    def masks(self, h, cache, kinds=None):
        pairs = zip(self.layers, original(self, h, cache, kinds), strict=True)
        return ["causal" if layer.layer_type == "full_attention" else m for layer, m in pairs]

    original = Gemma4TextModel._make_masks
    folder = sighted("gemma4", use_bidirectional_attention="vision", num_kv_shared_layers=0)
    with mlxrt.load(folder, prefill_chunk=24) as model:
        reply = model.generate(PROMPTS[1], max_tokens=4, temperature=0, logprobs=20)
    monkeypatch.setattr(Gemma4TextModel, "_make_masks", masks)
    assert_same_logprobs(reply, Reference(folder), PROMPTS[1])


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_vl"])
def test_a_quantised_checkpoint_matches_too(sighted, architecture):
    folder = sighted(architecture, bits=4)
    with mlxrt.load(folder) as model:
        assert model.info.quantization == "4-bit"
        reply = model.generate(PROMPTS[0], max_tokens=4, temperature=0, logprobs=20)
    assert_same_logprobs(reply, Reference(folder), PROMPTS[0])


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_the_tower_runs_in_the_models_dtype(sighted, architecture):
    spans = {}
    for dtype in ("float32", "bfloat16"):
        _, _vision, [(_, [insert])] = placed(sighted(architecture), PROMPTS[1:2], dtype)
        spans[dtype] = insert.span().embeddings
    assert spans["bfloat16"].dtype == mx.bfloat16
    error = mx.linalg.norm(spans["bfloat16"] - spans["float32"]) / mx.linalg.norm(spans["float32"])
    assert 0 < error.item() < 0.1


@pytest.mark.parametrize("architecture", TESTED)
def test_a_tower_stays_within_its_scratch_bytes(sighted, architecture):
    images = [[asking(picture(seed, (200, 200)))] for seed in (0, 1)]
    _, _vision, [(_, [first]), (_, [second])] = placed(sighted(architecture), images)
    first.span()  # This one reads the weights.
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    second.span()
    assert 0 < mx.get_peak_memory() - before <= second.scratch_bytes
