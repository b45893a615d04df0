"""Records what sentence-transformers gives for the retrieval tests' checkpoints.

    python -m scripts.retrieval_oracle

It needs torch and sentence-transformers, which the tests themselves do not. Of a real model's
vectors, every eighth component is kept.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.retrieval import checkpoints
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


def logits(model: str) -> np.ndarray:
    return CrossEncoder(model, device="cpu").predict(PAIRS, activation_fn=torch.nn.Identity())


def verdicts(model: str) -> np.ndarray:
    tokenizer = AutoTokenizer.from_pretrained(model)
    loaded = AutoModelForCausalLM.from_pretrained(model)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    prompts = (tokenizer.encode(JUDGE.format(*pair), add_special_tokens=False) for pair in PAIRS)
    last = [loaded(torch.tensor([prompt])).logits[0, -1] for prompt in prompts]
    return np.array([(row[yes] - row[no]).item() for row in last])


def main() -> None:
    recorded = {name: vectors(name)[:, ::8] for name in (checkpoints.MINILM, checkpoints.E5)}
    recorded[checkpoints.MARCO] = logits(checkpoints.MARCO)
    with tempfile.TemporaryDirectory() as parent:
        for name in checkpoints.EMBEDDERS:
            folder = checkpoints.write_embedder(Path(parent), name)
            recorded[folder.name] = vectors(str(folder))
        for name in checkpoints.RERANKERS:
            folder = checkpoints.write_reranker(Path(parent), name)
            recorded[folder.name] = (verdicts if name == "qwen3" else logits)(str(folder))
    lines = (
        f'"{name}": {json.dumps(x.astype(float).round(5).tolist())}' for name, x in recorded.items()
    )
    checkpoints.REFERENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
