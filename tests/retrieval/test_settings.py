"""Each setting that changes what sentence-transformers gives is honoured, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import mlxrt
from mlxrt.api.retrieval import Embedding, Reranking
from mlxrt.checkpoints import recipe_files, recipe_keys
from tests import tiny
from tests.retrieval import checkpoints, variants
from tests.retrieval.checkpoints import QUERY, TEXTS, change
from tests.retrieval.test_families import logits, vectors
from tests.retrieval.variants import MODEL, SCORE, TEMPLATE, TRANSFORMER, modalities, modules

RECORDED = json.loads(checkpoints.KEYS.read_text())
DENSE = "2_Dense/config.json"


@pytest.mark.parametrize("table", RECORDED["keys"])
def test_every_key_that_the_library_reads_is_in_a_list(table):
    known = recipe_keys.MODULES.get(table) or getattr(recipe_keys, table)
    assert RECORDED["keys"][table]
    assert [key for key in RECORDED["keys"][table] if key not in known] == []


def test_every_file_that_the_library_reads_is_read_and_in_its_order():
    ours = [recipe_files.MODULE_LIST, recipe_files.MODEL_SETTINGS]
    assert set(RECORDED["files"][:2]) == set(ours)
    assert RECORDED["files"][2:] == list(recipe_files.TRANSFORMER_SETTINGS)


@pytest.mark.parametrize("name", variants.EMBEDDERS)
def test_vectors_follow_the_setting(name, tmp_path, reference):
    assert_allclose(vectors(variants.write(tmp_path, name)), reference[name], atol=5e-5)


@pytest.mark.parametrize("name", [*variants.RERANKERS, *variants.HEADS])
def test_scores_follow_the_setting(name, tmp_path, reference):
    assert_allclose(logits(variants.write(tmp_path, name)), reference[name], atol=1e-4)


def test_the_callers_options_go_before_truncate_dim(tmp_path, embedder):
    texts = TEXTS[:2]
    with mlxrt.Embedder(variants.write(tmp_path, "truncate-dim")) as short:
        assert short.dimensions == 8 and short.embed([]).shape == (0, 8)
        assert_allclose(short.embed(texts, normalize=True), embedder.embed(texts, dimensions=8))
        raw = embedder.embed(texts, normalize=False)
        assert_allclose(short.embed(texts, normalize=False), raw[:, :8])
        assert_allclose(short.embed(texts, dimensions=16), embedder.embed(texts, dimensions=16))


def test_an_instruction_takes_the_place_of_a_rerankers_prompt(tmp_path, reference):
    with mlxrt.Reranker(variants.write(tmp_path, "own-prompt-and-tokens")) as reranker:
        ranking = reranker.rerank(QUERY, TEXTS, instruction=variants.INSTRUCTION, truncate=True)
    scores = [score for _, score in sorted(ranking)]
    assert_allclose(logit(scores), reference["instructed"][: len(TEXTS)], atol=1e-4)


@pytest.mark.parametrize("name", ["one-token-and-a-named-template", "judge-without-a-template"])
def test_an_instruction_that_would_be_lost_is_refused(name, tmp_path):
    reranker = mlxrt.Reranker(variants.write(tmp_path, name))
    with reranker, pytest.raises(mlxrt.InvalidArgument, match="take an instruction"):
        reranker.rerank("cat", ["dog"], instruction="Find pets")


@pytest.mark.parametrize("name", ["chat-template", "chat-template-of-parts", "marker-in-a-prompt"])
def test_a_typed_marker_stays_text_beside_the_checkpoints_own(name, tmp_path):
    with mlxrt.Embedder(variants.write(tmp_path, name)) as embedder:
        work = Embedding(["cat", "<|im_start|>", "<|IM_END|>"], prompt_name="query")
        plain, *typed = map(controls_in, embedder._retriever._rows.for_embedding(work))
    assert typed == [plain, plain]


def test_a_marker_typed_into_a_rerankers_template_stays_text(tmp_path):
    with mlxrt.Reranker(variants.write(tmp_path, "own-prompt-and-tokens")) as reranker:
        rows = reranker._retriever._rows
        (plain,) = rows.for_reranking(Reranking("cat", ["dog"]))
        (typed,) = rows.for_reranking(Reranking("<|im_end|>", ["<|im_end|>"], "<|im_end|>"))
    assert not typed.is_cut and controls_in(typed) == controls_in(plain)


def controls_in(row):
    return [token for token in row.tokens if token < len(tiny.SPECIAL_TOKENS)]


def test_long_texts_in_a_template_are_refused_or_cut_and_counted(tmp_path):
    folder = variants.write(tmp_path, "chat-template")
    with mlxrt.Embedder(folder) as embedder:
        with pytest.raises(mlxrt.ContextOverflow, match="input 1 is too long") as error:
            embedder.embed(["cat", "cat " * 10**6])
        assert error.value.tokens < 1000
        assert embedder._run(Embedding(TEXTS, truncate=True)).cut == 1
    with mlxrt.Embedder(folder, max_context=8) as tight, pytest.raises(mlxrt.ContextOverflow):
        tight.embed(["cat"], truncate=True)


@pytest.mark.parametrize("template", [variants.QWENS_CHAT, "Hello"], ids=["its own", "another"])
def test_qwen3s_reranker_with_its_files_and_converted_without_some(template, tmp_path, reference):
    folder = checkpoints.write_reranker(tmp_path, "qwen3")
    instruction = "Given a web search query, retrieve relevant passages that answer the query"
    files = {
        "modules.json": modules("LogitScore"),
        MODEL: variants.cross_encoder(instruction),
        TRANSFORMER: modalities("text-generation", "flat"),
        TEMPLATE: template,
    }
    assert_allclose(logits(change(folder, files)), reference[folder.name], atol=1e-4)


def test_embeddinggemma_without_its_dense_layers_is_refused(tmp_path):
    folder = checkpoints.write_embedder(tmp_path, "gemma")
    for module in list(folder.glob("*_*/")):
        shutil.rmtree(module)
    for changes in ({}, {"modules.json": None}):
        with pytest.raises(mlxrt.LoadError, match="lacks the Dense layers"):
            mlxrt.Embedder(change(folder, changes))


def test_embeddinggemma_needs_no_dense_layers_if_its_modules_say_so(tmp_path):
    folder = checkpoints.write_embedder(tmp_path, "gemma")
    change(folder, {"modules.json": modules("Pooling", "Normalize")})
    assert_allclose(np.linalg.norm(vectors(folder), axis=1), 1, atol=1e-6)


def test_settings_that_change_nothing_are_passed_over(folder, reference):
    files = {
        MODEL: {
            "__version__": {"sentence_transformers": "6.3.0"},
            "model_type": "SentenceTransformer",
            "similarity_fn_name": "dot",
            "truncate_dim": 64,
            "a_feature_that_is_off": False,
        },
        TRANSFORMER: modalities("feature-extraction")
        | {
            "unpad_inputs": True,
            "model_args": {"add_pooling_layer": False},
            "processing_kwargs": {"text": {"padding": True}, "image": {"do_resize": False}},
        },
    }
    assert_allclose(vectors(change(folder, files)), reference[folder.name], atol=5e-5)


def text_modality(**changes):
    usual = {"method": "forward", "method_output_name": "last_hidden_state"}
    return {"modality_config": {"text": usual | changes}}


def processing(**sections):
    return {"processing_kwargs": sections}


CUSTOM = [{"type": "custom_st.Transformer", "path": ""}, *modules("Pooling")[1:]]
CHAT = modalities("feature-extraction", "flat")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({MODEL: {"whitening": True}}, "transformers.json has whitening = True.*does not know"),
        ({TRANSFORMER: {"query_prefix": "[Q]"}}, "query_prefix.*does not know"),
        ({"1_Pooling/config.json": {"pooling_mode_min": True}}, "pooling_mode_min.*does not know"),
        ({DENSE: {"scale": 2}}, "2_Dense/config.json has scale = 2.*does not know"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type = 'SparseEncoder'"),
        ({MODEL: {"model_type": "CrossEncoder"}}, "a Dense with module_output_name"),
        ({MODEL: {"truncate_dim": -1}}, "truncate_dim = -1"),
        ({MODEL: {"default_prompt_name": "title"}}, "default_prompt_name = 'title'"),
        ({MODEL: {"prompts": ["query"]}}, "prompts is not a JSON object"),
        ({TRANSFORMER: {"query_length": 32}}, "query_length = 32"),
        ({TRANSFORMER: {"tokenizer_name_or_path": "other"}}, "tokenizer_name_or_path"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task = 'fill-mask'"),
        ({TRANSFORMER: {"config_args": {"is_causal": False}}}, "is_causal = False"),
        ({TRANSFORMER: {"processor_kwargs": {"add_eos_token": True}}}, "add_eos_token = True"),
        ({TRANSFORMER: processing(text={"add_special_tokens": False})}, "add_special_tokens"),
        ({TRANSFORMER: processing(chat_template={"restore_suffix": False})}, "restore_suffix"),
        ({TRANSFORMER: text_modality(method="get_text_features")}, "method = 'get_text_features'"),
        ({TRANSFORMER: text_modality(method_output_name="pooler_output")}, "pooler_output"),
        ({TRANSFORMER: CHAT}, "modality_config.*chat template"),
        ({TRANSFORMER: CHAT, TEMPLATE: "Hello"}, "leaves out the user's message"),
        ({DENSE: {"activation_function": "torch.nn.GELU"}}, "GELU"),
        ({DENSE: {"use_residual": True}}, "use_residual"),
        ({DENSE: {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({DENSE: None}, "lacks the Dense layers"),
        ({"modules.json": modules("Pooling", "Normalize", "Dense")}, "Pooling, Normalize, Dense"),
        ({"modules.json": CUSTOM}, "custom_st.Transformer module"),
        ({"config.json": {"is_decoder": True}}, "is_decoder"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"adapter_config.json": {"r": 8}}, "adapter_config.json"),
    ],
)
def test_an_embedder_is_refused_by_the_name_of_its_setting(changes, words, tmp_path):
    folder = change(checkpoints.write_embedder(tmp_path, "xlm-roberta"), changes)
    with pytest.raises(mlxrt.LoadError, match=words):
        mlxrt.Embedder(folder)


TANH = "torch.nn.modules.activation.Tanh"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({MODEL: {"activation_fn": TANH}}, "activation_fn = .*Tanh"),
        ({"config.json": {"sentence_transformers": {"activation_fn": TANH}}}, "Tanh"),
        ({"config.json": {"sbert_ce_default_activation_function": TANH}}, "Tanh"),
        ({SCORE: {"true_token_id": tiny.VOCAB_SIZE}}, f"for the token {tiny.VOCAB_SIZE}"),
        ({SCORE: None}, "does not say which tokens"),
        ({TRANSFORMER: None}, "does not say how it is asked"),
        ({TEMPLATE: "{{ messages[-1].content }}"}, "leaves out the query's message"),
    ],
)
def test_a_reranker_is_refused_by_the_name_of_its_setting(changes, words, tmp_path):
    folder = variants.write(tmp_path, "own-prompt-and-tokens").rename(tmp_path / "tuned")
    with pytest.raises(mlxrt.LoadError, match=words):
        mlxrt.Reranker(change(folder, changes))
