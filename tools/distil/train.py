"""Fits an EAGLE-3 head: a ridge regression first, then a few passes of distillation."""

import json
import random
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np

from mlxrt.forward.heads.eagle import Eagle3

VOCABULARY = 6000
RIDGE = 0.01
BATCH = 4
MLP_RATE = 5e-4
REGRESSED_RATE = 5e-5  # at the MLP's rate, the first steps would undo the regression
TEMPERATURE = 0.7  # of the model's distribution, as the head is to match its likeliest token
NOISE = 0.3  # on the hidden states, against learning so little text by heart


def config_for(target) -> dict:
    args = target.language.args
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": args.intermediate_size,
        "num_attention_heads": args.num_attention_heads,
        "num_key_value_heads": args.num_attention_heads,  # values as wide as the regression
        "rms_norm_eps": args.rms_norm_eps,
        "rope_theta": args.rope_theta,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": VOCABULARY,
    }


class Trainer:
    def __init__(self, target, examples) -> None:
        self.target, self.examples = target, examples
        self.head = Eagle3(config_for(target), target, ())
        counts = np.bincount(np.concatenate([e.tokens for e in examples]), None, target.vocab_size)
        self.ids = np.sort(np.argsort(-counts, kind="stable")[:VOCABULARY])
        self.head.lm_head.weight = target.logits(mx.eye(target.hidden_size)).T[mx.array(self.ids)]
        self.head.lm_head.freeze()
        self.head.freeze(keys="columns", recurse=False)
        # The layers' outputs differ in size by orders of magnitude, which one rate cannot suit.
        sample = mx.concatenate(
            [e.hidden[e.prompt :, : -target.hidden_size] for e in examples[:64]]
        )
        self.scale = mx.rsqrt(sample.astype(mx.float32).square().mean(0))

    def regress(self) -> None:
        """Make the head a linear map of the states and the token, by attending to itself."""
        head, size = self.head, self.target.hidden_size
        gram = moment = total = squares = 0.0
        for example in self.examples:
            tokens, taps, wanted, rows = self._batch([example])
            embedded = head.midlayer.input_layernorm(self.target.embedding(tokens))
            known = mx.concatenate([taps, embedded], -1)[0, rows]
            gram, moment = gram + known.T @ known, moment + known.T @ wanted
            total, squares = total + len(rows), squares + wanted.square().mean(1).sum()
            mx.eval(gram, moment, squares)
        rms = mx.sqrt(squares / total)
        solved = np.linalg.solve(np.array(gram) + RIDGE * total * np.eye(len(gram)), moment)
        weights = mx.array(solved.T, mx.float32) / rms
        attention = head.midlayer.self_attn
        head.fc.weight = weights[:, :-size]
        attention.v_proj.weight = mx.pad(weights[:, -size:], [(0, 0), (0, size)])
        attention.o_proj.weight = mx.eye(size)
        attention.q_proj.weight = mx.random.normal((size, 2 * size)) * size**-0.5
        attention.k_proj.weight = mx.array(attention.q_proj.weight)
        head.midlayer.mlp.down_proj.weight *= 0
        head.norm.weight *= rms

    def distil(self, epochs: int) -> None:
        steps = epochs * -(-len(self.examples) // BATCH)
        rates = (optimizers.cosine_decay(rate, steps) for rate in (MLP_RATE, REGRESSED_RATE))
        optimizer = optimizers.MultiOptimizer(
            [optimizers.AdamW(rate, bias_correction=True) for rate in rates],
            [lambda path, _: "mlp" in path],
        )
        gradient, shuffler = nn.value_and_grad(self.head, self._loss), random.Random(0)
        for epoch in range(epochs):
            order, agreed = shuffler.sample(self.examples, len(self.examples)), []
            for first in range(0, len(order), BATCH):
                (_, agreement), gradients = gradient(*self._batch(order[first : first + BATCH]))
                optimizer.update(self.head, gradients)
                mx.eval(self.head.parameters(), optimizer.state, agreement)
                agreed.append(agreement.item())
            print(f"epoch {epoch + 1}: the head agrees on {np.mean(agreed):.1%}", flush=True)

    def save(self, folder: Path) -> None:
        tensors = self.head.tensors
        del tensors["columns"]
        tensors["fc.weight"] = tensors["fc.weight"] * self.scale
        tensors["d2t"] = mx.array(self.ids - np.arange(VOCABULARY))
        tensors["t2d"] = mx.array(np.isin(np.arange(self.target.vocab_size), self.ids))
        folder.mkdir(parents=True, exist_ok=True)
        mx.save_safetensors(folder / "model.safetensors", tensors)
        (folder / "config.json").write_text(json.dumps(config_for(self.target), indent=1))

    def _batch(self, examples):
        """Tokens with the states before them, then the model's output at the replies' rows."""
        size, longest = self.target.hidden_size, max(len(e.hidden) for e in examples) - 1
        tokens, taps, last, rows = [], [], [], []
        for index, (text, hidden, prompt) in enumerate(examples):
            count = len(hidden) - 1
            tokens.append(mx.pad(text[1:-1], (0, longest - count)))
            taps.append(mx.pad(hidden[:-1, :-size], [(0, longest - count), (0, 0)]))
            last.append(hidden[prompt - 1 :, -size:])
            rows += range(index * longest + prompt - 2, index * longest + count)
        wanted = self.target.trunk.norm(mx.concatenate(last).astype(mx.float32))
        return mx.stack(tokens), mx.stack(taps) * self.scale, wanted, mx.array(rows)

    def _loss(self, tokens, taps, wanted, rows):
        head = self.head
        noise = mx.random.uniform(-NOISE, NOISE, taps.shape[1:]) * 3**0.5
        output, _ = head(tokens, head.features([taps + noise]), [None], "causal")
        ours, theirs = head.lm_head(output.flatten(0, 1)[rows]), head.lm_head(wanted)
        loss = nn.losses.cross_entropy(ours, mx.softmax(theirs / TEMPERATURE, -1), reduction="mean")
        return loss, (ours.argmax(-1) == theirs.argmax(-1)).mean()
