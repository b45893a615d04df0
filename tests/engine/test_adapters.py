"""Named adapters, through the public interface and beside stock mlx-lm."""

import json
import math
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

import mlxrt
from mlxrt.loading import adapters
from mlxrt.memory import sharing
from tests.adapters import greedy, write_adapters
from tests.engine.test_sharing import watch_sharing
from tests.speculation.strategies import strategy

PROMPT = list(range(40, 110))
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    return write_adapters(checkpoint(bits=4), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def model(checkpoint, trained):
    with mlxrt.load(checkpoint(bits=4), adapters=trained[0]) as model:
        yield model


def logits_of(session, model, tokens):
    model.prefill({session: tokens})
    return session.pending.logits


def test_one_batch_gives_each_row_its_own_tokens_and_its_own_prefix(model, trained):
    rows = [{"adapter": name} for name in trained[1]]
    expected = [greedy(stock, PROMPT) for stock in trained[1].values()]
    assert len({*map(tuple, expected)}) == 3
    for cached in (0, len(PROMPT) - 1):
        replies = model.generate_many([PROMPT] * 3, row_options=rows, **GREEDY)
        assert [reply.tokens for reply in replies] == expected
        assert [reply.usage.cached_tokens for reply in replies] == [cached] * 3
    assert model.info.adapters == ("sql", "Poet")


def test_drafts_and_shared_prefixes_stay_with_their_adapter(checkpoint, trained, monkeypatch):
    monkeypatch.setattr(sharing, "SHORTEST", 64)
    folders, stock = trained
    rows = [(name, [*PROMPT, *[last] * 12]) for name in stock for last in (7, 8)]
    expected = [greedy(stock[name], prompt) for name, prompt in rows]

    def propose(row):  # one adapter's tokens, so wrong for the others
        return expected[2][len(row.tokens) - len(rows[0][1]) :][:3]

    with mlxrt.load(checkpoint(bits=4), adapters=folders, share_prefixes=True) as model:
        model.register_strategy(strategy("mine", propose))
        passes, options = watch_sharing(model, monkeypatch), GREEDY | {"speculation": "mine"}
        chosen = [{"adapter": name} for name, _ in rows]
        replies = model.generate_many([p for _, p in rows], row_options=chosen, **options)
    assert [reply.tokens for reply in replies] == expected
    assert [64] * 6 in passes and replies[2].speculation.accepted


def test_a_prefix_on_disk_follows_the_adapters_content(checkpoint, trained, tmp_path):
    folders, stock = trained
    for folder, cached in (("sql", False), ("Poet", False), ("sql", True)):
        options = {"adapters": {"same": folders[folder]}, "cache_dir": tmp_path}
        with mlxrt.load(checkpoint(bits=4), **options) as model:
            reply = model.generate(PROMPT, adapter="same", **GREEDY)
        assert reply.tokens == greedy(stock[folder], PROMPT)
        assert bool(reply.usage.cached_tokens) == cached


def test_sessions_keep_their_adapter_through_forks_and_files(model, checkpoint, trained, tmp_path):
    folders, stock = trained
    session, path = model.session(adapter="sql"), tmp_path / "session"
    model.prefill({session: PROMPT[:9]})
    session.save(path)

    def check(logits, name):
        np.testing.assert_allclose(logits, stock[name](mx.array([PROMPT[:11]]))[0, -1], atol=2e-3)

    for each in (session.fork(), model.load_session(path)):
        check(logits_of(each, model, PROMPT[9:11]), "sql")
    with mlxrt.load(checkpoint(bits=4), adapters={"sql": folders["Poet"]}) as retrained:
        check(logits_of(retrained.load_session(path), retrained, PROMPT[9:11]), "Poet")
        model.session(adapter="Poet").save(path)
        with pytest.raises(mlxrt.MlxrtError, match="uses the adapter 'Poet'"):
            retrained.load_session(path)


def test_a_saved_chat_remembers_its_adapter(model, tmp_path):
    chat, path = model.chat(adapter="sql", **GREEDY), tmp_path / "chat"
    chat.send("the red cat")
    chat.save(path)
    expected = chat.send("why").tokens
    assert model.load_chat(path, **GREEDY).send("why").tokens == expected
    assert model.load_chat(path, adapter=None, **GREEDY).send("why").tokens != expected


def test_bad_names_and_options(model, checkpoint, trained):
    for call in (model.session, lambda **options: model.generate("Hi", **options)):
        with pytest.raises(ValueError, match="no adapter named 'SQL'; choose one of: sql, Poet"):
            call(adapter="SQL")
    folder = trained[0]["sql"]
    for options, cause in (
        ({"adapters": [folder]}, "maps names"),
        ({"adapters": {"": folder}}, "name must be"),
        ({"adapters": {"a": "gone"}}, "not an adapter"),
        ({"adapters": {"a": folder}, "adapter": folder}, "a name to every"),
    ):
        with pytest.raises(mlxrt.MlxrtError, match=cause):
            mlxrt.load(checkpoint(), **options)


def write_peft(folder, tensors, **config):
    named = {f"base_model.model.{name}": array for name, array in tensors.items()}
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), named)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("named", [True, False])
def test_a_peft_adapter_matches_its_merged_weights(checkpoint, tmp_path, named):
    merged, tensors, random = mlx_lm.load(str(checkpoint()))[0], {}, np.random.default_rng(0)
    for name, rank, alpha in (("0.self_attn.v_proj", 4, 8), ("1.mlp.down_proj", 2, 3)):
        linear = dict(merged.named_modules())[path := f"model.layers.{name}"]
        outputs, inputs = linear.weight.shape
        a, b = (mx.array(random.normal(0, 0.1, s)) for s in ((rank, inputs), (outputs, rank)))
        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
        linear.weight += alpha / (math.sqrt(rank) if named else rank) * b @ a
    patterns = {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"down_proj": 3}}
    folder = write_peft(tmp_path, tensors, use_rslora=named, **patterns)
    options = {"adapters": {"a": folder}} if named else {"adapter": folder}
    with mlxrt.load(checkpoint(), **options) as model:
        logits = logits_of(model.session(adapter="a" if named else None), model, PROMPT)
    np.testing.assert_allclose(logits, merged(mx.array([PROMPT]))[0, -1], atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "theirs", "ours"),
    [
        ("llama", "lm_head", "lm_head"),
        ("nemotron_h", "model.layers.0.mixer.out_proj", "backbone.layers.0.mixer.out_proj"),
    ],
)
def test_pefts_other_names_match_merged_weights(checkpoint, tmp_path, architecture, theirs, ours):
    base = checkpoint(architecture, tie_word_embeddings=False)
    merged = mlx_lm.load(str(base))[0]
    linear = dict(merged.named_modules())[ours]
    outputs, inputs = linear.weight.shape
    random = np.random.default_rng(0)
    a, b = (mx.array(random.normal(0, 0.1, shape)) for shape in ((4, inputs), (outputs, 4)))
    tensors = {f"{theirs}.lora_A.weight": a, f"{theirs}.lora_B.weight": b}
    if theirs == "lm_head":
        tensors["lm_head.base_layer.weight"] = linear.weight.astype(mx.bfloat16)
    linear.weight += 2 * b @ a
    with mlxrt.load(base, adapters={"a": write_peft(tmp_path, tensors)}) as model:
        logits = logits_of(model.session(adapter="a"), model, PROMPT)
    np.testing.assert_allclose(logits, merged(mx.array([PROMPT]))[0, -1], atol=1e-3)


def test_what_cannot_run_is_refused_by_name(checkpoint, tmp_path):
    stock = mlx_lm.load(str(checkpoint()))[0]
    outputs, inputs = stock.layers[0].mlp.up_proj.weight.shape

    def pair(path="model.layers.0.mlp.up_proj", width=inputs, value=1.0):
        a, b = mx.full((4, width), value), mx.ones((outputs, 4))
        return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}

    for tensors, config, cause in (
        (pair(), {"use_dora": True}, "use_dora"),
        (pair(), {"peft_type": "IA3"}, "IA3"),
        (pair(), {"init_lora_weights": "pissa_niter_4"}, "pissa"),
        (pair(), {"lora_alpha": None}, "no scale"),
        (pair() | {"lm_head.weight": mx.ones((2, 2))}, {}, "holds .*lm_head.weight"),
        (pair() | {"lm_head.base_layer.weight": mx.ones((2, 2))}, {}, "a head that is not"),
        (pair("model.visual.blocks.0.attn.qkv"), {}, "factors for the vision tower"),
        (dict([pair().popitem()]), {}, "only one"),
        (pair(width=7), {}, r"does not fit tiny: .*up_proj has factors of \(7, 4\)"),
        (pair("model.layers.9.mlp.up_proj"), {}, "layers.9.* is not in the model"),
        (pair("model.embed_tokens"), {}, "only projections"),
        (pair(value=math.nan), {}, "not finite"),
    ):
        with pytest.raises(mlxrt.MlxrtError, match=cause):
            adapters.read("a", write_peft(tmp_path, tensors, **config), stock, "tiny", "float32")


def changed_copy(folder, target, **settings):
    config = shutil.copytree(folder, target) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return target


def test_an_adapters_own_chat_template_is_used(load, checkpoint, trained, tmp_path):
    folder = changed_copy(trained[0]["sql"], tmp_path / "sql")
    template = "Q: {{ messages[-1].content }}<|endoftext|>A:"
    (folder / "chat_template.jinja").write_text(template)
    stock = mlx_lm.load(str(checkpoint(bits=4)))[1]
    asked = [{"role": "user", "content": "Hi"}]
    own = stock.apply_chat_template(asked, chat_template=template)
    assert load(checkpoint(bits=4), adapter=folder).tokenize(asked) == own
    named = load(checkpoint(bits=4), adapters={"sql": folder})
    assert named.generate(asked, adapter="sql", **GREEDY).tokens == greedy(trained[1]["sql"], own)
    assert named.tokenize(asked) == stock.apply_chat_template(asked, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("base", "is_told"),
    [
        ("me/tiny-llama-Instruct", True),
        ("mlx-community/Tiny-Llama-4bit", False),
        ("/hub/models--me--tiny-llama-bf16/snapshots/0a1b", False),
    ],
)
def test_an_adapter_for_another_base_is_told(
    load, checkpoint, trained, tmp_path, caplog, base, is_told
):
    folder = changed_copy(trained[0]["sql"], tmp_path / "sql", model=base)
    load(checkpoint(bits=4), adapter=folder)
    load(checkpoint(bits=4), adapters={"sql": folder})
    assert caplog.text.count(f"was trained on {base}") == 2 * is_told


def test_a_peft_setting_that_is_not_known_is_refused(load, checkpoint, tmp_path):
    config = {"peft_type": "LORA", "lora_alpha": 8, "use_next_years_trick": True}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(mlxrt.LoadError, match="use_next_years_trick"):
        load(checkpoint(), adapter=tmp_path)
