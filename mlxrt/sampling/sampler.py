"""One row's sampling settings and state."""

import copy
import hashlib
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from numbers import Integral

import mlx.core as mx
import numpy as np

from mlxrt.api.sampling import HostSampler, Sampling
from mlxrt.errors import GenerationError
from mlxrt.grammar.matcher import Matcher
from mlxrt.sampling.host import Stateful
from mlxrt.sampling.penalties import Penalties, Vector
from mlxrt.sampling.thought import ThoughtBudget


class Sampler:
    """Everything that one sequence's next token depends on, apart from the logits."""

    def __init__(self, settings: Sampling, end_tokens: frozenset[int] = frozenset()) -> None:
        self.settings = settings
        self.end_tokens = end_tokens
        self.penalties = Penalties(settings)
        self.begin(())

    @property
    def on_host(self) -> bool:
        return self.settings.sampler is not None

    @property
    def runs_users_code(self) -> bool:
        """That may have a memory, so it must see only positions that the reply reaches."""
        return self.on_host or self.settings.logits_processors is not None

    def begin(
        self,
        tokens: Sequence[int],
        *,
        generated: int = 0,
        images: Iterable[bytes] = (),
        matcher: Matcher | None = None,
        thought: ThoughtBudget | None = None,
        choice: int = 0,
        logprobs: int | None = None,
    ) -> None:
        """Forget all state and start after `tokens`, whose last `generated` are the reply's.

        `images` has a digest of each thing in the prompt that its tokens do not show.
        """
        prompt = tokens[: len(tokens) - generated]
        self.matcher = matcher
        self._thought = thought
        self.logprobs = logprobs
        self._choice = choice
        self._position = len(prompt)
        # Without it, one seed would make all prompts of one length lean to the same answer.
        self._prompt_key = b""
        if self.settings.seed is not None:
            self._prompt_key = _digest_of(prompt, images)
        self._tokens = list(prompt) if self.runs_users_code else []
        self._host: HostSampler | None = None
        self.penalties.reset(prompt)
        self._reseed()
        for token in tokens[len(prompt) :]:
            self.commit(token)

    def commit(self, token: int) -> None:
        if self.matcher is not None:
            self.matcher.commit(token)
        self._thought = self._thought and self._thought.after(token)
        self._position += 1
        self.penalties.commit(token)
        if self.runs_users_code:
            self._tokens.append(token)
        if not self.on_host:
            return
        with _blaming_host():
            if isinstance(host := self._own_host(), Stateful):
                host.commit(token)

    def mask(self, ahead: Sequence[int] = ()) -> bytes | None:
        """One bit for each token that may follow the uncommitted ones `ahead`; None for all."""
        mask = self.matcher.mask(ahead) if self.matcher else None
        if self._thought is None:
            return mask
        return reduce(ThoughtBudget.after, ahead, self._thought).narrow(mask)

    def fork(self) -> "Sampler":
        twin = copy.copy(self)
        twin.penalties = copy.deepcopy(self.penalties)
        twin.matcher = self.matcher and self.matcher.clone()
        twin._tokens = list(self._tokens)
        twin._reseed()
        if self._host is not None:
            with _blaming_host():
                twin._host = twin._seeded(self._host)
        return twin

    def entropy(self, ahead: int = 0) -> bytes:
        """Sixteen bytes fixed by seed, prompt, choice and position: one draw's randomness."""
        return self._digest(self._position + ahead)

    def process(self, logits: mx.array) -> mx.array:
        """One row, [1, vocabulary], through the logits processors. It stays lazy."""
        tokens = mx.array(np.array(self._tokens, np.int32))
        shape = logits.shape
        with _blaming_host("a logits processor"):
            for processor in self.settings.logits_processors or ():
                logits = processor(tokens, logits)
        if not isinstance(logits, mx.array) or logits.shape != shape:
            raise GenerationError(f"a logits processor must return an MLX array of shape {shape}")
        return logits

    def draw_on_host(self, logits: Vector) -> int:
        allowed = logits > float("-inf")  # read first: the sampler may write to its logits
        with _blaming_host():
            token = self._own_host()(logits, list(self._tokens))
        if (
            isinstance(token, bool)
            or not isinstance(token, Integral)
            or not 0 <= token < len(logits)
        ):
            raise GenerationError(f"the host sampler returned {token!r:.40}, not a token id")
        if not allowed[token] and self.mask() is not None:
            rule = "grammar" if self.matcher else "reasoning budget"
            raise GenerationError(f"the host sampler chose token {token}, which the {rule} forbids")
        return int(token)

    def _own_host(self) -> HostSampler:
        # Copied on first use and not in `begin`, so that a fault in users' code fails one row.
        if self._host is None:
            assert self.settings.sampler is not None
            self._host = self._seeded(self.settings.sampler)
        return self._host

    def _seeded(self, host: HostSampler) -> HostSampler:
        return host.seeded(int.from_bytes(self._digest(-1))) if isinstance(host, Stateful) else host

    def _reseed(self) -> None:
        self._seed = secrets.randbits(128) if self.settings.seed is None else self.settings.seed

    def _digest(self, position: int) -> bytes:
        key = f"{self._seed:x} {self._choice} {position}"
        return hashlib.blake2b(self._prompt_key + key.encode(), digest_size=16).digest()


def _digest_of(prompt: Sequence[int], images: Iterable[bytes]) -> bytes:
    return hashlib.sha256(np.array(prompt, "<i4").tobytes() + b"".join(images)).digest()


@contextmanager
def _blaming_host(who: str = "the host sampler") -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # no signal reaches the engine's thread: it is their doing
        raise GenerationError(f"{who} raised {error!r}") from error
