"""The model's own replies, with its hidden states at every position."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

from mlxrt.forward.segment import Segment

ROWS = 64  # replies made together, and stored in one file
REPLY_TOKENS = 112
PROMPTS_A_PASS = 16


class Example(NamedTuple):
    tokens: mx.array
    hidden: mx.array  # the tapped layers side by side, for all tokens but the last
    prompt: int  # how many of the tokens are the prompt's


def examples(packed, taps, prompts, end_tokens, folder: Path) -> Iterator[Example]:
    """Files that `folder` already has are not made again."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, first in enumerate(range(0, len(prompts), ROWS)):
        batch, path = prompts[first : first + ROWS], folder / f"{index:03}.safetensors"
        if not path.exists():
            print(f"making replies {first + 1} to {first + len(batch)}", flush=True)
            mx.random.seed(index)
            arrays = {
                f"{row}.{name}": mx.array(value)
                for row, example in enumerate(_reply(packed, taps, batch, end_tokens))
                for name, value in example._asdict().items()
            }
            mx.save_safetensors(partial := folder / "partial.safetensors", arrays)
            partial.rename(path)
        arrays = mx.load(path)
        for row in range(len(batch)):
            tokens, hidden, prompt = (arrays[f"{row}.{name}"] for name in Example._fields)
            yield Example(tokens, hidden, prompt.item())


def _reply(packed, taps, prompts, end_tokens) -> list[Example]:
    texts = [list(prompt) for prompt in prompts]
    caches, hidden = [packed.store.new()], [[]]

    def read(rows, ends):
        """Feed each row up to its end, in one pass."""
        parts = [texts[row][caches[row].length : end] for row, end in zip(rows, ends, strict=True)]
        segments = [Segment(caches[r], len(p), len(p)) for r, p in zip(rows, parts, strict=True)]
        output = packed.run(segments, mx.array([token for part in parts for token in part]), taps)
        states = mx.concatenate([output.taps[layer] for layer in taps], -1).astype(mx.bfloat16)
        mx.eval(output.logits, output.state, states)
        for row, part, stop in zip(rows, parts, accumulate(map(len, parts)), strict=True):
            hidden[row].append(states[stop - len(part) : stop])
        return output.logits

    # The template's opening is read once.
    shared = next(i for i, tokens in enumerate(zip(*prompts, strict=False)) if len({*tokens}) > 1)
    read([0], [shared])
    caches += [packed.store.fork(caches[0], shared) for _ in texts[1:]]
    hidden += [list(hidden[0]) for _ in texts[1:]]
    live = list(range(len(texts)))
    for first in range(0, len(live), PROMPTS_A_PASS):
        rows = live[first : first + PROMPTS_A_PASS]
        read(rows, [-1] * len(rows))
    for step in range(REPLY_TOKENS):
        logits = read(live, [None] * len(live))
        # Drawing every second token keeps a small model out of loops, and near its greedy text.
        tokens = mx.random.categorical(logits / 0.7) if step % 2 else mx.argmax(logits, -1)
        for row, token in zip(live, tokens.tolist(), strict=True):
            texts[row].append(token)
        if not (live := [row for row in live if texts[row][-1] not in end_tokens]):
            break
    for cache in caches:
        packed.store.release(cache)
    return [
        Example(mx.array(text), mx.concatenate(states), len(prompt))
        for text, states, prompt in zip(texts, hidden, prompts, strict=True)
    ]
