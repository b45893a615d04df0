"""Whether a checkpoint embeds or reranks, and how, by its sentence-transformers files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, recipe_files
from mlxrt.checkpoints import recipe_keys as keys
from mlxrt.checkpoints.config import Config
from mlxrt.checkpoints.keys import KnownKeys
from mlxrt.checkpoints.recipe_files import CURE, MODEL_SETTINGS, Module, refuse_unless, section
from mlxrt.errors import LoadError

ENCODERS = ("bert", "roberta", "xlm-roberta", "modernbert")
# Conversions drop the pooling's folder. Only these families always pool in one way.
DECODERS = {"qwen3": "lasttoken", "gemma3_text": "mean"}

_CLASSIFIES = "ForSequenceClassification"
_POOLINGS = ("cls", "mean", "max", "lasttoken")
_POOLING_SWITCH = re.compile(r"pooling_mode_(\w+?)(_tokens?)?")


class _Pipeline(NamedTuple):
    """A way through the modules that mlxrt runs, in sentence-transformers' words."""

    modules: str  # a pattern for their classes, in order
    transformer_task: str
    method_output_name: str
    module_output_name: str


_EMBEDDER = _Pipeline(
    "Transformer, Pooling(, Dense)*(, Normalize)*",
    "feature-extraction",
    "last_hidden_state",
    "token_embeddings",
)
_POOLED_SCORER = _EMBEDDER._replace(modules="Transformer, Pooling(, Dense)+")
_CLASSIFIER = _Pipeline("Transformer", "sequence-classification", "logits", "scores")
_JUDGE = _Pipeline("Transformer, LogitScore", "text-generation", "logits", "causal_logits")


class Dense(NamedTuple):
    """A projection after the pooling."""

    weights: Path
    tanh: bool


class Chat(NamedTuple):
    """How texts go through the chat template."""

    format: str  # of a message's content: "flat", "structured" or "auto"
    arguments: Config
    is_required: bool  # If not, a template that cannot take the texts is left unused.


class Judge(NamedTuple):
    """A language model that reranks by the logits of its answers."""

    answers: tuple[int, ...]  # the token for true, and any for false; empty if none are stated
    lost_answers: bool  # it lists a LogitScore, whose settings are missing


@dataclass(frozen=True)
class Recipe:
    max_tokens: int
    lowercase: bool
    prompts: dict[str, str]
    default_prompt: str | None
    chat: Chat | None
    # Only for a reranker:
    reranks: bool = False
    judge: Judge | None = None
    may_use_qwens_prompt: bool = False  # if it has no chat template for a query and a document
    # For an embedding model, and for a reranker that scores a pooled vector:
    pooling: str = ""
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    dimensions: int | None = None  # how many are kept, after normalising


def task_of(folder: Path, config: Config) -> str:
    """One of "generate", "embed" and "rerank"."""
    family = config.get("model_type")
    kinds = [module.kind for module in recipe_files.modules_of(folder)]
    classes = _classes(config)
    if "Pooling" in kinds:
        is_cross = files.read_json(folder / MODEL_SETTINGS).get("model_type") == "CrossEncoder"
        return "rerank" if is_cross else "embed"
    if family in (*ENCODERS, "qwen3") and classes.endswith(_CLASSIFIES):
        return "rerank"
    if family in ENCODERS and classes.endswith("Model"):
        return "embed"
    if family == "gemma3_text" and config.get("use_bidirectional_attention"):
        return "embed"
    if family == "qwen3":  # Their configs are a chat model's, so a conversion has only its name.
        if "LogitScore" in kinds or _is_named("qwen3-reranker", folder):
            return "rerank"
        if _is_named("qwen3-embedding", folder):
            return "embed"
    return "generate"


def is_judge(folder: Path, config: Config) -> bool:
    """Whether a reranker is a language model, and has no head of its own for the score."""
    pools = any(module.kind == "Pooling" for module in recipe_files.modules_of(folder))
    has_head = pools or _classes(config).endswith(_CLASSIFIES)
    return config.get("model_type") in DECODERS and not has_head


def _classes(config: Config) -> str:
    return " ".join(map(str, config.get("architectures") or ()))


def lacks_files(folder: Path) -> bool:
    """Whether it is an embedding model that was fetched without a module that it cannot lack."""
    config = files.read_json(folder / "config.json")
    family = config.get("model_type")
    if family not in (*ENCODERS, *DECODERS):
        return False
    try:
        if task_of(folder, config) != "embed":
            return False
        modules = recipe_files.modules_of(folder)
        if family in ENCODERS and not recipe_files.settings_of("Pooling", modules):
            return True
        return lacks_dense(folder, config)
    except LoadError:  # A file is damaged, and loading will say which.
        return False


def lacks_dense(folder: Path, config: Config) -> bool:
    """Whether Dense layers are missing. It reads the names of the weights."""
    modules = recipe_files.modules_of(folder)
    folders = [module.folder for module in modules if module.kind == "Dense"]
    needed = [each / name for each in folders for name in ("config.json", files.SINGLE_FILE)]
    is_missing = not all(file.is_file() for file in needed)
    if config.get("model_type") != "gemma3_text":
        return is_missing
    # Only a list of modules can say that EmbeddingGemma's two were left out on purpose.
    return (is_missing or not modules) and not recipe_files.has_merged_dense(folder)


def read(name: str, folder: Path, config: Config) -> Recipe:
    """Refuses, by name, whatever would give other numbers than the checkpoint's makers get.

    The weights need not be there yet.
    """
    family = str(config.get("model_type"))
    if family not in (*ENCODERS, *DECODERS):
        raise LoadError(
            f"{name} has the architecture {family!r}, and mlxrt embeds and reranks only with "
            f"these: {', '.join((*ENCODERS, *DECODERS))}"
        )
    positions = config.get("position_embedding_type", "absolute")
    if family != "modernbert":
        refuse_unless(positions == "absolute", name, f"{positions} position embeddings")
    recipe_files.check_config(name, folder, config)
    modules = recipe_files.modules_of(folder)
    recipe_files.check_modules(name, modules)

    embeds = task_of(folder, config) != "rerank"
    # Of a reranker without a list of modules, sentence-transformers reads only config.json.
    model = files.read_json(folder / MODEL_SETTINGS) if embeds or modules else {}
    keys.MODEL.check(model, f"{name}'s {MODEL_SETTINGS}", CURE)
    file_name, transformer = recipe_files.transformer_settings(folder)
    recipe_files.check_transformer(f"{name}'s {file_name}", transformer)
    prompts, default_prompt = _prompts(name, model)
    recipe = Recipe(
        max_tokens=max_tokens(folder, config),
        lowercase=bool(transformer.get("do_lower_case")),
        prompts=prompts,
        default_prompt=default_prompt,
        chat=_chat(transformer),
        reranks=not embeds,
    )

    _check_dense_outputs(name, modules, recipe.reranks)
    if embeds or any(module.kind == "Pooling" for module in modules):
        pipeline = _EMBEDDER if embeds else _POOLED_SCORER
        recipe = _with_pooling(recipe, name, family, modules, model)
    elif is_judge(folder, config):
        pipeline = _JUDGE
        recipe = _with_judge(recipe, name, folder, config, modules)
    else:
        pipeline = _CLASSIFIER
        is_qwens = not transformer and _is_named("qwen3-reranker", folder)
        recipe = replace(recipe, may_use_qwens_prompt=is_qwens)
        labels = len(config.get("id2label") or "1")
        refuse_unless(labels == 1, name, f"{labels} labels, not one score")
    _check_order(name, pipeline, modules)
    _check_outputs(f"{name}'s {file_name}", pipeline, transformer)
    if not embeds and not transformer:  # sentence-transformers then takes any template it finds
        recipe = replace(recipe, chat=Chat("auto", {}, is_required=False))
    return recipe


def max_tokens(folder: Path, config: Config) -> int:
    positions = configs.context_length(config)
    if "roberta" in str(config.get("model_type")):
        positions -= config.get("pad_token_id", 1) + 1  # they begin after the padding token's id
    _, transformer = recipe_files.transformer_settings(folder)
    stated = (
        section(transformer, "processing_kwargs", "text").get("max_length")
        or section(transformer, "processor_kwargs").get("model_max_length")
        or transformer.get("max_seq_length")
        or files.read_json(folder / "tokenizer_config.json").get("model_max_length")
    )
    return min(positions, stated) if isinstance(stated, int) and stated > 0 else positions


def _is_named(words: str, folder: Path) -> bool:
    if folder.parent.name == "snapshots":  # in the hub's cache
        folder = folder.parents[1]
    return words in folder.name.lower()


def _check_order(name: str, pipeline: _Pipeline, modules: list[Module]) -> None:
    order = ", ".join(module.kind for module in modules)
    is_usual = re.fullmatch(pipeline.modules, order) is not None
    refuse_unless(is_usual or not modules, name, f"the modules {order}")


def _check_dense_outputs(name: str, modules: list[Module], reranks: bool) -> None:
    """Each Dense passes the vector on, but for a reranker's last, which gives the score."""
    layers = [module.settings() for module in modules if module.kind == "Dense"]
    for number, settings in enumerate(layers, 1):
        scores = reranks and number == len(layers)
        output = settings.get("module_output_name") or "sentence_embedding"
        is_usual = output == ("scores" if scores else "sentence_embedding")
        refuse_unless(is_usual, name, f"a Dense with module_output_name = {output!r}")
        if scores:
            labels = settings.get("out_features")
            refuse_unless(labels == 1, name, f"{labels} labels, not one score")


def _check_outputs(what: str, pipeline: _Pipeline, transformer: Config) -> None:
    """The Transformer can be told to load another head, or to pass on another of its outputs."""
    modalities = section(transformer, "modality_config")
    modality = section(modalities, "message") or section(modalities, "text")
    refuse_unless(bool(modality) or not modalities, what, "a modality_config without text")
    keys.MODALITY.check(modality, f"{what}, in modality_config,", CURE)
    stated = {
        "transformer_task": transformer.get("transformer_task"),
        "module_output_name": transformer.get("module_output_name"),
        "method_output_name": modality.get("method_output_name"),
    }
    usual = KnownKeys(refused={key: (getattr(pipeline, key),) for key in stated})
    usual.check(stated, what, CURE)


def _prompts(name: str, model: Config) -> tuple[dict[str, str], str | None]:
    """The prompts by name, and the name of the default."""
    prompts = {key: text or "" for key, text in section(model, "prompts").items()}
    are_texts = all(isinstance(text, str) for text in prompts.values())
    refuse_unless(are_texts, name, "prompts that are not texts")
    default = model.get("default_prompt_name")
    is_listed = default in (None, "query", "document", *prompts)  # those two are empty if left out
    refuse_unless(is_listed, name, f"default_prompt_name = {default!r} but no such prompt")
    return prompts, default


def _chat(transformer: Config) -> Chat | None:
    message = section(transformer, "modality_config", "message")
    if not message:
        return None
    known = keys.TEMPLATE_ARGUMENTS
    given = section(transformer, "processing_kwargs", "chat_template")
    arguments = {key: given[key] for key in given if key in known.honoured or key not in known}
    return Chat(message.get("format", "auto"), arguments, is_required=True)


def _with_judge(
    recipe: Recipe, name: str, folder: Path, config: Config, modules: list[Module]
) -> Recipe:
    _, transformer = recipe_files.transformer_settings(folder)
    is_described = bool(modules and transformer)
    is_qwens = _is_named("qwen3-reranker", folder)
    if not is_described and not is_qwens:
        raise LoadError(
            f"{name} does not say how it is asked: use the original checkpoint, or copy its "
            "sentence_bert_config.json here"
        )
    score = recipe_files.settings_of("LogitScore", modules)
    lost_answers = bool(modules) and not score
    # A conversion that dropped the LogitScore's folder may have dropped the template's file too.
    may_lack_template = is_qwens and lost_answers and recipe.chat is not None
    judge = Judge(
        answers=_answers(name, score, config.get("vocab_size", 0)),
        lost_answers=lost_answers,
    )
    chat = recipe.chat
    if chat is not None and may_lack_template:
        chat = chat._replace(is_required=False)
    may_use_qwens_prompt = may_lack_template or not is_described
    return replace(recipe, judge=judge, chat=chat, may_use_qwens_prompt=may_use_qwens_prompt)


def _answers(name: str, score: Config, vocab_size: int) -> tuple[int, ...]:
    if not score:
        return ()
    answers: list[Any] = [score.get("true_token_id")]
    if score.get("false_token_id") is not None:
        answers.append(score["false_token_id"])
    for token in answers:
        is_token = isinstance(token, int) and 0 <= token < vocab_size
        refuse_unless(is_token, name, f"a LogitScore for the token {token!r}")
    return tuple(answers)


def _with_pooling(
    recipe: Recipe, name: str, family: str, modules: list[Module], model: Config
) -> Recipe:
    pooling = recipe_files.settings_of("Pooling", modules)
    if not pooling and family in ENCODERS:
        raise LoadError(
            f"{name} does not say how its vectors are pooled: use the original checkpoint, or "
            "copy its modules.json and 1_Pooling/config.json here"
        )
    modes = _pooling_modes(pooling) if pooling else [DECODERS[family]]
    refuse_unless(len(modes) == 1 and modes[0] in _POOLINGS, name, f"{' + '.join(modes)} pooling")
    # A prompt that has gone through the chat template is always pooled.
    if any(recipe.prompts.values()) and recipe.chat is None:
        pools_prompts = pooling.get("include_prompt", True)
        refuse_unless(pools_prompts, name, "pooling that leaves out the prompt")

    dimensions = model.get("truncate_dim")
    if dimensions is not None:
        is_count = isinstance(dimensions, int) and dimensions > 0
        refuse_unless(is_count, name, f"truncate_dim = {dimensions!r}")
    return replace(
        recipe,
        pooling=modes[0],
        dense=tuple(_dense(module) for module in modules if module.kind == "Dense"),
        normalize=not modules or any(module.kind == "Normalize" for module in modules),
        dimensions=dimensions,
    )


def _pooling_modes(settings: Config) -> list[str]:
    stated = settings.get("pooling_mode")
    if stated:
        return list(map(str, stated)) if isinstance(stated, list) else [str(stated)]
    switches = (_POOLING_SWITCH.fullmatch(key) for key, is_on in settings.items() if is_on)
    return [switch[1] for switch in switches if switch] or ["mean"]


def _dense(module: Module) -> Dense:
    weights = module.folder / files.SINGLE_FILE
    settings = module.settings()
    if not settings:  # a conversion of EmbeddingGemma, whose layers have no activation
        return Dense(weights, tanh=False)
    activation = settings.get("activation_function", keys.TANH[0])
    return Dense(weights, tanh=activation in keys.TANH)
