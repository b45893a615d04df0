"""What a strategy promises, and for which requests."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

from mlxrt.api.sampling import Sampling
from mlxrt.api.speculation import Exactness
from mlxrt.errors import InvalidArgument
from mlxrt.sampling.host import identity

MODES = ("device-greedy", "device-gumbel", "host")
DOMAINS = ("greedy-only", "penalty-free", "any")
SHAPES = ("linear", "block", "tree")


@dataclass(frozen=True)
class Certificate:
    """A strategy's promise of `exactness` for every request that the other fields admit."""

    id: str
    exactness: Exactness
    _: KW_ONLY
    modes: Collection[str] = ("device-greedy", "device-gumbel")
    grammar: bool = True
    logit_bias: bool = True
    domain: str = "any"
    shape: str = "linear"
    host_samplers: Collection[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise InvalidArgument("a certificate's id must be a non-empty string")
        if not (isinstance(self.grammar, bool) and isinstance(self.logit_bias, bool)):
            raise InvalidArgument("a certificate's grammar and logit_bias must be True or False")
        checked_names("domain", [self.domain], DOMAINS)
        checked_names("shape", [self.shape], SHAPES)
        object.__setattr__(self, "exactness", Exactness.of(self.exactness))
        object.__setattr__(self, "modes", checked_names("mode", self.modes, MODES))
        object.__setattr__(self, "host_samplers", checked_names("host sampler", self.host_samplers))


def objection(certificate: Certificate, settings: Sampling, constrained: bool) -> str | None:
    """What a request asks for that `certificate` does not cover, if anything."""
    mode = "host" if settings.sampler is not None else MODES[0 if settings.greedy else 1]
    if mode not in certificate.modes:
        return f"{mode} sampling"
    if settings.sampler is not None:
        name = identity(settings.sampler)
        if {name, name.partition("(")[0]}.isdisjoint(certificate.host_samplers):
            return f"the host sampler {name!r}"
    if constrained and not certificate.grammar:
        return "a grammar"
    if settings.logit_bias and not certificate.logit_bias:
        return "logit_bias"
    if settings.penalised and certificate.domain != "any":
        return "penalties"
    if certificate.domain == "greedy-only" and not settings.greedy:
        return "sampling that is not greedy"
    return None


def checked_names(kind: str, names: object, known: Collection[str] = ()) -> frozenset[str]:
    """`names` as a set of strings, all among `known` if that is given."""
    if isinstance(names, str) or not isinstance(names, Collection):
        raise InvalidArgument(f"expected a list of {kind} names, not {names!r:.40}")
    for name in names:
        if not isinstance(name, str) or (known and name not in known):
            choices = f"; choose from {', '.join(known)}" if known else ""
            raise InvalidArgument(f"unknown {kind} {name!r:.40}{choices}")
    return frozenset(names)


def invariant(strategy: str, shape: str) -> tuple[Certificate]:
    """The certificate that each built-in strategy holds."""
    exactness = Exactness.SEED_PATH_INVARIANT
    hosts = ["mirostat"]
    return (Certificate(f"{strategy}/1", exactness, modes=MODES, shape=shape, host_samplers=hosts),)
