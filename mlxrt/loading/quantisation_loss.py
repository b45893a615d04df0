"""How far a quantised copy's predictions are from its original's, on one short text."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.loading.assembly import assemble
from mlxrt.loading.corrections import Module
from mlxrt.loading.expanding import expand
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import in_dtype
from mlxrt.system import device

_MOST_TOKENS = 512
TEXT = """\
A lock on a canal lifts a boat without a pump. The boat enters a chamber, the lower gates close
behind it, and water runs in from the higher reach until both levels are equal. Only then can the
upper gates be opened, because even a small difference presses on them with the weight of several
tonnes. Each passage lets one chamber of water run downhill, so a canal needs a reservoir at its
summit, and in a dry summer boats are asked to wait and share.

Question: A chamber is 22 metres long and 4 metres wide, and the boat rises by 3 metres. How much
water does one passage use?
Answer: The volume is 22 * 4 * 3 = 264 cubic metres, which is 264,000 litres.

```python
def passages_left(reservoir: float, chamber: float, reserve: float = 0.1) -> int:
    \"\"\"How many boats can pass before the reservoir falls to its reserve.\"\"\"
    if chamber <= 0:
        raise ValueError("the chamber must hold some water")
    usable = reservoir * (1 - reserve)
    return int(usable // chamber)
```

{"lock": 14, "name": "Mill Lane", "open": true, "boats_today": 37, "notes": ["gate leaks"]}

Dear Sir or Madam, I am writing to ask whether the locks will be open during the first week of
August. We would like to travel with two children, and have never steered a boat before. Could you
tell us how long the journey takes, and where we can stay for the night? Thank you for your help.
"""


class Loss(NamedTuple):
    kl: float  # nats for each token, from the original to the copy
    agreement: float  # the share of tokens at which both predict the same next one
    tokens: int


def measure(original: Checkpoint, copy: Checkpoint, trust_remote_code: bool) -> Loss:
    tokenizer = load_tokenizer(original, trust_remote_code=trust_remote_code)
    tokens = tokenizer.encode(TEXT)[: min(_MOST_TOKENS, original.context_length)]
    expected = _logprobs(original, tokens, trust_remote_code)
    found = _logprobs(copy, tokens, trust_remote_code)
    possible = np.isfinite(expected)
    terms = np.exp(expected[possible]) * (expected[possible] - found[possible])
    agreement = np.mean(expected.argmax(-1) == found.argmax(-1))
    return Loss(float(terms.sum()) / len(tokens), float(agreement), len(tokens))


def _logprobs(checkpoint: Checkpoint, tokens: list[int], trust_remote_code: bool) -> np.ndarray:
    """One pass, in which each layer's weights are read when it runs and then let go of."""
    module = assemble(checkpoint, trust_remote_code)
    module.eval()
    dtype = checkpoint.stored_dtype
    if device.is_cpu():  # only float32 products are quick there
        dtype = "float32"
        expand(module)
    module.update(in_dtype(module, module.parameters(), dtype, checkpoint.stored_dtype))
    cache = make_prompt_cache(module)
    for layer in module.layers:
        _forget_after_its_call(layer)
    logits = module(mx.array([tokens]), cache=cache)[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def _forget_after_its_call(layer: Module) -> None:
    kind = type(layer)
    run: Callable[..., Any] = kind.__call__

    def call(self: Module, *arguments: Any, **options: Any) -> Any:
        output = run(self, *arguments, **options)
        mx.eval(output)
        self.apply(lambda weight: mx.array([]))
        mx.clear_cache()
        return output

    object.__setattr__(layer, "__class__", type(kind.__name__, (kind,), {"__call__": call}))
