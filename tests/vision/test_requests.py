"""Images in the engine: shared passes, caches, chats and refusals."""

import gc
import itertools
import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from PIL import Image

import mlxrt
from mlxrt.checkpoints import vlm
from mlxrt.errors import ImageError, OutOfMemory
from mlxrt.memory.budget import MemoryBudget
from mlxrt.system.extras import how_to_install
from tests.engine.support import around_passes, engine_of, settled
from tests.vision.seeing import asking, encoded, picture

GREEDY = {"temperature": 0, "max_tokens": 8}
QUESTION = "what is in the picture, a cat or a dog?"


@pytest.fixture(scope="module", params=["gemma3", "qwen3_vl"])
def folder(request, sighted):
    return sighted(request.param)


@pytest.fixture
def model(folder):
    with mlxrt.load(folder) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def uncached(folder):
    with mlxrt.load(folder, prefix_cache_limit=0) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def tiled(sighted):
    with mlxrt.load(sighted("idefics3")) as loaded:
        yield loaded


def test_two_images_and_a_text_share_passes_and_give_their_solo_replies(
    model, uncached, instant_tasks
):
    prompts = [[asking(picture(0), QUESTION)], [asking(picture(1), QUESTION)], QUESTION]
    options = {**GREEDY, "ignore_eos": True, "speculation": "off"}
    replies = [reply.tokens for reply in model.generate_many(prompts, **options)]
    assert max(step.decode_rows for step in model.stats().recent) == 3
    assert replies == [uncached.generate(prompt, **options).tokens for prompt in prompts]
    assert len(set(map(tuple, replies))) == 3


def test_the_cache_serves_the_same_image_and_never_another(model, uncached):
    before = model.count_tokens([asking(QUESTION)])

    def ask(model, seed):
        return model.generate([asking(QUESTION, picture(seed), QUESTION)], **GREEDY)

    first, other, again = ask(model, 0), ask(model, 1), ask(model, 0)
    assert other.usage.cached_tokens < before
    assert other.tokens == ask(uncached, 1).tokens != first.tokens
    assert again.usage.cached_tokens > first.usage.prompt_tokens - 16
    assert again.tokens == first.tokens


def test_a_follow_up_neither_decodes_an_image_again_nor_runs_its_tower(model, uncached, work):
    chat = model.chat(**GREEDY)
    first = chat.send(QUESTION, images=[picture(0)])
    second = chat.send("why?")
    assert work == {"decode": 1, "encode": 1}
    third = chat.send("and this?", images=[picture(1)])
    assert work == {"decode": 2, "encode": 2}
    assert second.usage.cached_tokens >= first.usage.prompt_tokens - 16
    assert third.usage.cached_tokens >= second.usage.prompt_tokens - 16
    assert third.tokens == uncached.generate(chat.messages[:-1], **GREEDY).tokens


def test_tower_output_is_reused_where_the_kv_is_not(model, uncached, work):
    model.generate([asking(picture(0), QUESTION)], **GREEDY)
    moved = [asking("now look at it twice", picture(0), picture(0))]
    reply = model.generate(moved, **GREEDY)
    assert work["encode"] == 1
    assert reply.tokens == uncached.generate(moved, **GREEDY).tokens


def test_saved_and_forked_chats_keep_their_images(model, uncached, tmp_path, work):
    (path := tmp_path / "picture.png").write_bytes(picture(0))
    chat = model.chat(**GREEDY)
    chat.send(QUESTION, images=[path])
    path.unlink()
    chat.save(tmp_path / "with", kv=True)
    chat.save(tmp_path / "without", kv=False)
    expected = chat.fork().send("why?").tokens
    assert uncached.load_chat(tmp_path / "without", **GREEDY).send("why?").tokens == expected
    work.clear()
    with mlxrt.load(model.name) as fresh:
        assert fresh.load_chat(tmp_path / "with", **GREEDY).send("why?").tokens == expected
    assert work["encode"] == 0


def test_preemption_and_recovery_keep_images(folder, uncached, work, monkeypatch, instant_tasks):
    prompts = [[asking(picture(seed), QUESTION)] for seed in range(2)]
    options = {"temperature": 0, "max_tokens": 72, "ignore_eos": True, "speculation": "off"}
    budget, decodes = MemoryBudget(1 << 30), itertools.count()

    def trouble(run, segments, *rest):
        step = next(decodes) if [segment.length for segment in segments] == [1, 1] else None
        if step == 1:
            raise RuntimeError("a passing fault")
        if step == 4:  # Evict all tower output, and leave no room to grow.
            budget.make_room(budget.obtainable)
            budget.ceiling = budget.used
        return run(segments, *rest)

    with mlxrt.load(folder, memory_limit=budget) as model:
        around_passes(model, monkeypatch, trouble)
        replies = model.generate_many(prompts, **options)
        assert model.stats().preemptions and model.stats().faults
    assert work["encode"] > len(prompts)
    for reply, solo in zip(replies, uncached.generate_many(prompts, **options), strict=True):
        assert reply.tokens == solo.tokens


def test_a_tower_that_does_not_fit_the_budget_is_refused(sighted):
    with mlxrt.load(sighted("gemma4"), memory_limit=16 << 20) as model:
        length = model.count_tokens(QUESTION, images=[picture(0)])
        assert model.generate([7] * length, **GREEDY).tokens
        with pytest.raises(OutOfMemory):
            model.generate(QUESTION, images=[picture(0)], **GREEDY)


def test_closing_frees_the_weights_though_a_chat_lives_on(sighted):
    folder = sighted("gemma3")
    gc.collect()
    before = mx.get_active_memory()
    with mlxrt.load(folder) as model:
        chat = model.chat(**GREEDY)
        chat.send(QUESTION, images=[picture(0)])
    assert mx.get_active_memory() - before < model.info.weight_bytes // 10
    assert len(chat.messages) == 2


def test_splitting_off_gives_one_tile_and_its_own_cache_entry(tiled):
    options = {"images": [picture(5)], **GREEDY}
    split = tiled.generate(QUESTION, **options)
    whole = tiled.generate(QUESTION, image_splitting=False, **options)
    # A tile is 16 tokens, and three more frame it.
    assert whole.usage.prompt_tokens == tiled.count_tokens(QUESTION) + 16 + 3
    assert split.usage.prompt_tokens > whole.usage.prompt_tokens + 4 * 16
    assert whole.usage.cached_tokens < 10


def test_threads_that_differ_in_splitting_do_not_mix(tiled):
    def count(seed):
        return tiled.count_tokens("a", images=[picture(seed)], image_splitting=seed % 2 == 0)

    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(count, range(100, 124)))
    assert counts == [count(0), count(1)] * 12


def test_typed_markers_stay_text(tiled):
    typed = "<image><fake_token_around_image>"
    plain, marked = (tiled.count_tokens(text, images=[picture(0)]) for text in ("a", f"a{typed}"))
    assert marked == plain + len(typed)


def test_odd_shapes_are_seen_or_refused_clearly(sighted, tiled):
    def ask(model, *size):
        return model.generate("a", images=[Image.new("RGB", size, "red")], max_tokens=1)

    with mlxrt.load(sighted("qwen3_vl")) as qwen:
        for size in ((1, 1), (3, 3), (150, 1)):
            assert ask(qwen, *size).usage.prompt_tokens and ask(tiled, *size).usage.prompt_tokens
        with pytest.raises(ImageError, match="cannot take an image of 1 x 900"):
            ask(qwen, 1, 900)
    with mlxrt.load(sighted("lfm2_vl")) as lfm2, pytest.raises(ImageError, match="cannot take"):
        ask(lfm2, 2, 500)


def test_bad_images_are_refused_before_any_is_decoded(tiled, work):
    with pytest.raises(ImageError, match="at most 64 images, not 65"):
        tiled.generate("a", images=[picture(50)] * 65)
    with pytest.raises(ImageError, match="image 2 of 2: this is not a PNG"):
        tiled.generate("a", images=[picture(50), encoded(Image.new("L", (4, 4)), "BMP")])
    assert not work
    assert tiled.count_tokens("a", images=[picture(50)] * 64, image_splitting=False) > 64 * 16


def test_a_text_model_refuses_images(checkpoint):
    with mlxrt.load(checkpoint()) as model:
        for prompt, images in (("a", [picture(0)]), ([asking(picture(0), "a")], None)):
            with pytest.raises(ImageError, match="is a text model"):
                model.generate(prompt, images=images)


def test_an_unknown_family_serves_text_only(sighted, monkeypatch):
    monkeypatch.setattr(vlm, "has_family", lambda config: False)
    with mlxrt.load(sighted("gemma3")) as model:
        assert not model.info.vision
        assert model.generate("a", **GREEDY).tokens
        with pytest.raises(ImageError, match=r"on text only.*that mlx-vlm has"):
            model.generate("a", images=[picture(0)])


def changed_copy(folder, target, name, change):
    shutil.copytree(folder, target)
    settings = json.loads((target / name).read_text())
    change(settings)
    (target / name).write_text(json.dumps(settings))
    return target


def test_a_broken_tower_fails_its_own_request_only(sighted, tmp_path):
    def deepen(config):
        config["vision_config"]["num_hidden_layers"] += 1

    with mlxrt.load(
        changed_copy(sighted("gemma3"), tmp_path / "m", "config.json", deepen)
    ) as model:
        options = {"temperature": 0, "max_tokens": 16}
        text = model.stream(QUESTION, **options)
        with pytest.raises(mlxrt.MlxrtError, match="cannot build the vision tower"):
            model.generate(QUESTION, images=[picture(0)])
        assert text.result().tokens == model.generate(QUESTION, **options).tokens


def test_other_processor_settings_do_not_reuse_kv_on_disk(sighted, tmp_path):
    folder = changed_copy(sighted("idefics3"), tmp_path / "m", "config.json", dict)

    def cached_tokens():
        with mlxrt.load(folder, cache_dir=tmp_path / "kv") as model:
            return model.generate(QUESTION, images=[picture(0)] * 4, **GREEDY).usage.cached_tokens

    assert cached_tokens() == 0
    assert cached_tokens() > 100
    settings = folder / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("0.5", "0.4"))
    assert cached_tokens() < 16


def test_a_processors_own_code_is_not_run_without_trust(sighted, tmp_path):
    def point_at_own_code(settings):
        settings["image_processor_type"] = "Own"
        settings["auto_map"] = {"AutoImageProcessor": "own.Own"}

    name = "preprocessor_config.json"
    folder = changed_copy(sighted("idefics3"), tmp_path / "m", name, point_at_own_code)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with mlxrt.load(folder) as model, pytest.raises(ImageError, match="trust_remote_code=True"):
        model.generate("a", images=[picture(0)])
    assert not (tmp_path / "ran").exists()


WITHOUT_THE_EXTRA = """
import sys
import mlxrt
with mlxrt.load(sys.argv[1]) as model:
    print(model.generate("a", temperature=0, max_tokens=8).tokens, "mlx_vlm" in sys.modules)
sys.modules.update(mlx_vlm=None, pillow_heif=None, PIL=None)
with mlxrt.load(sys.argv[1]) as model:
    print(model.generate("a", temperature=0, max_tokens=8).tokens, model.info.vision)
    model.generate("a", images=[b"image"])
"""


def test_text_needs_no_extra_and_an_image_names_the_command_for_it(sighted):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, sighted("gemma3")]
    result = subprocess.run(command, capture_output=True, text=True)
    installed, missing = result.stdout.splitlines()
    assert installed == missing and installed.endswith("] False")
    assert f"ImageError: images need the vision extra: {how_to_install('vision')}" in result.stderr


def test_finished_requests_keep_no_image_files(sighted):
    def photo(seed):
        return picture(seed) + bytes(3 << 20)  # decoders stop at the picture's end

    with mlxrt.load(sighted("gemma3"), memory_limit=20 << 20) as model:
        model.generate("What?", images=photo(0), max_tokens=1)
        tracemalloc.start()
        try:
            for seed in range(1, 41):
                model.generate("What?", images=photo(seed), max_tokens=1)
            assert settled(model).prefix_bytes and len(engine_of(model).prefix_cache) > 10
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 6 << 20
