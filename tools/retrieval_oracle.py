"""Records what sentence-transformers gives for the retrieval tests' checkpoints, and the keys that
it reads.

    python -m tools.retrieval_oracle

It needs torch and sentence-transformers, which the tests themselves do not. Of a real model's
vectors, every eighth component is kept.
"""

import ast
import inspect
import json
import re
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.base.modules.transformer import ModalityParams, ProcessingKwargs
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from tests.retrieval import checkpoints, variants
from tests.retrieval.checkpoints import QUERY, TEXTS

# From the model card of Qwen3-Reranker.
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n"
    "<think>\n\n</think>\n\n"
)
PAIRS = [*((QUERY, text) for text in TEXTS), (TEXTS[-1], TEXTS[0]), (TEXTS[-1][:600], TEXTS[-1])]


def vectors(model: str) -> np.ndarray:
    """For the texts, and then for the query under its own prompt."""
    loaded = SentenceTransformer(model, device="cpu")
    return np.vstack([loaded.encode(TEXTS), loaded.encode_query([QUERY])])


def logits(model: str, prompt: str | None = None) -> np.ndarray:
    loaded = CrossEncoder(model, device="cpu")
    return loaded.predict(PAIRS, prompt=prompt, activation_fn=torch.nn.Identity())


def verdicts(model: str) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(model)
    loaded = AutoModelForCausalLM.from_pretrained(model)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = (tokenizer.encode(JUDGE.format(*pair), add_special_tokens=False) for pair in PAIRS)
    last = [loaded(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
    return np.array([(row[yes] - row[no]).item() for row in last])


def keys_read(code: Callable, *holders: str) -> set[str]:
    """Each key in `holder[key]`, `holder.get(key)`, `key in holder` and `hasattr(holder, key)`."""
    found = set()
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))):
        match node:
            case (
                ast.Subscript(holder, ast.Constant(str(key)))
                | ast.Call(ast.Attribute(holder, "get" | "pop"), [ast.Constant(str(key)), *_])
                | ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [holder])
                | ast.Call(ast.Name("hasattr" | "getattr"), [holder, ast.Constant(str(key)), *_])
            ) if ast.unparse(holder) in holders:
                found.add(key)
    return found


def parameters(code: Callable) -> set[str]:
    listed = inspect.signature(code).parameters.values()
    return {each.name for each in listed if each.kind is not each.VAR_KEYWORD} - {"self"}


def quoted(code: object, pattern: str) -> list[str]:
    """The strings in the source that match, in order."""
    return list(dict.fromkeys(re.findall(f'"({pattern})"', inspect.getsource(code))))


def module_keys(module: type) -> set[str]:
    """A module's settings are the arguments of its class."""
    return parameters(module.__init__) | {*module.config_keys, *module.config_key_renames}


def known_keys() -> dict[str, list[str]]:
    """By the name of the table in mlxrt/checkpoints/recipe_keys.py that must list them."""
    model, config = set(), set()
    for kind in (BaseModel, SentenceTransformer, CrossEncoder):
        model |= keys_read(kind, "model_config")
        config |= keys_read(kind._load_default_modules, "config")
    model |= keys_read(BaseModel._get_model_type, "config")
    config |= keys_read(CrossEncoder.get_default_activation_fn, "config")
    config |= keys_read(Transformer.__init__, "config", "self.config")
    transformer = module_keys(Transformer) - {"model_name_or_path"}
    transformer |= set(quoted(Transformer.load_config, r"\w+_args"))
    template = parameters(PreTrainedTokenizerBase.apply_chat_template) - {"conversation"}
    template |= keys_read(Transformer, "chat_template_kwargs") - {"load_audio_from_video"}
    switches = quoted(inspect.getmodule(Pooling), r"pooling_mode_\w+")
    tables = {
        "MODULE_ENTRY": keys_read(BaseModel, "module_config"),
        "MODEL": model,
        "CONFIG": config,
        "CONFIG_SECTION": keys_read(CrossEncoder, "config.sentence_transformers"),
        "TRANSFORMER": transformer,
        "MODALITY": set(ModalityParams.__annotations__),
        "PROCESSING": set(ProcessingKwargs.__annotations__),
        "TEMPLATE_ARGUMENTS": template,
        "Pooling": module_keys(Pooling) | set(switches),
        "Dense": module_keys(Dense),
        "Normalize": module_keys(Normalize),
        "LogitScore": module_keys(LogitScore),
    }
    return {name: sorted(keys) for name, keys in tables.items()}


def files_read() -> list[str]:
    return [*quoted(BaseModel, r"[\w-]+\.json"), *quoted(Transformer, r"[\w-]+\.json")]


def main() -> None:
    read = {"files": files_read(), "keys": known_keys()}
    checkpoints.KEYS.write_text(json.dumps(read, indent=1) + "\n")

    recorded = {name: vectors(name)[:, ::8] for name in (checkpoints.MINILM, checkpoints.E5)}
    recorded[checkpoints.MARCO] = logits(checkpoints.MARCO)
    with tempfile.TemporaryDirectory() as parent:
        for name in checkpoints.EMBEDDERS:
            folder = checkpoints.write_embedder(Path(parent), name)
            recorded[folder.name] = vectors(str(folder))
        for name in checkpoints.RERANKERS:
            folder = checkpoints.write_reranker(Path(parent), name)
            recorded[folder.name] = (verdicts if name == "qwen3" else logits)(str(folder))
        for name in variants.EMBEDDERS:
            recorded[name] = vectors(str(variants.write(Path(parent), name)))
        for name in (*variants.RERANKERS, *variants.HEADS):
            recorded[name] = logits(str(variants.write(Path(parent), name)))
        instructed = str(variants.write(Path(parent) / "again", "own-prompt-and-tokens"))
        recorded["instructed"] = logits(instructed, variants.INSTRUCTION)
    lines = (
        f'"{name}": {json.dumps(x.astype(float).round(5).tolist())}' for name, x in recorded.items()
    )
    checkpoints.REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
