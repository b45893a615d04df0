"""Distils an EAGLE-3 head for SmolLM2-135M from the model's own replies, and measures it.

python tools/distil HEAD            make the data, train, and write the head into HEAD
python tools/distil HEAD --measure  tokens a pass, and speed, through the engine
"""

import argparse
import time
from pathlib import Path

import prompts

import mlxrt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLIES = 640


def distil(head: Path, data_folder: Path, epochs: int) -> None:
    import data  # after mlxrt, which must bind BLAS before MLX is imported
    import mlx.core as mx
    import mlx_lm
    import train

    from mlxrt.forward.heads.base import Target
    from mlxrt.forward.heads.eagle import Eagle3
    from mlxrt.forward.packed import pack
    from mlxrt.forward.structure import ModelStructure

    module, tokenizer = mlx_lm.load(MODEL)
    module.set_dtype(mx.float32)
    target = Target(ModelStructure(module), module.model_type)
    taps = (*Eagle3(train.config_for(target), target, ()).taps, target.layer_count - 1)
    chats = ([{"role": "user", "content": prompt}] for prompt in prompts.split()[0][:REPLIES])
    encoded = [tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
    packed = pack(module, fingerprint=None)
    examples = list(data.examples(packed, taps, encoded, tokenizer.eos_token_ids, data_folder))
    print(f"{sum(len(each.tokens) - each.prompt for each in examples):,} tokens of replies")
    mx.random.seed(0)
    trainer = train.Trainer(target, examples)
    trainer.regress()
    trainer.distil(epochs)
    trainer.save(head)


def measure(head: Path, count: int, max_tokens: int, drafts: int, strategies: list[str]) -> None:
    """Greedy replies, one at a time. The strategies take turns, so that they share any noise."""
    options = {"temperature": 0, "max_tokens": max_tokens}
    with mlxrt.load(MODEL, draft_model=head) as model:
        model._backend.engine.packed.max_verify_length = drafts + 1
        for kind, texts in {"like": prompts.split()[1], "new": prompts.NEW_KINDS}.items():
            totals = {name: [0, 0, 0.0] for name in strategies}
            for text in texts[:count]:
                for name, total in totals.items():
                    stream = model.stream(text, speculation=name, **options)
                    next(stream)  # the prompt is not timed
                    began, reply = time.perf_counter(), stream.result()
                    total[0] += reply.usage.completion_tokens - 1
                    total[1] += reply.speculation.accepted if reply.speculation else 0
                    total[2] += time.perf_counter() - began
            for name, (tokens, accepted, seconds) in totals.items():
                rates = (
                    f"{tokens / (tokens - accepted):.2f} a pass, {tokens / seconds:.1f} a second"
                )
                print(f"{kind} prompts, {name}: {tokens} tokens, {rates}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("head", type=Path)
    parser.add_argument("--data", type=Path, help="keeps the replies (default: HEAD/data)")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("--prompts", type=int, default=16, help="of each kind, to measure on")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--drafts", type=int, default=1, help="draft tokens a pass")
    parser.add_argument("--speculation", nargs="+", default=["off", "trained", "auto"])
    args = parser.parse_args()
    if args.measure:
        measure(args.head, args.prompts, args.max_tokens, args.drafts, args.speculation)
    else:
        distil(args.head, args.data or args.head / "data", args.epochs)
