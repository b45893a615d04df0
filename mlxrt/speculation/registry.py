"""The strategies of one model, and the choice among their certificates for a request."""

from collections.abc import Collection
from dataclasses import dataclass

from mlxrt.api.sampling import Sampling
from mlxrt.api.speculation import Exactness
from mlxrt.errors import InvalidArgument
from mlxrt.speculation.certificate import SHAPES, Certificate, checked_names, objection
from mlxrt.speculation.forced import ForcedTokens
from mlxrt.speculation.strategy import Strategy

CAPABILITIES = (*SHAPES, "ancestor-mask", "host-compatible")
_SWITCHES = ("auto", "off")


@dataclass(frozen=True, eq=False)
class Entry:
    """A strategy with its declarations as they were checked, whatever it changes later."""

    strategy: Strategy
    id: str
    hashes: tuple[str, str]
    certificates: tuple[Certificate, ...]
    capabilities: frozenset[str]
    taps: frozenset[int]
    reserved_bytes: int


Grant = tuple[Entry, Certificate]


def check_default(speculation: object, has_draft_model: bool) -> None:
    """Check the `speculation=` of `load`, when only the built-in strategies exist."""
    known = [*_SWITCHES, "prompt-lookup", "grammar", "trained"]
    known += ["draft-model"] * has_draft_model
    if speculation not in known:
        raise _unknown(speculation, known)


class Registry:
    def __init__(self, architecture: str, layer_count: int) -> None:
        self.entries: tuple[Entry, ...] = ()  # replaced whole, so that any thread may read it
        self._architecture = architecture
        self._layer_count = layer_count

    def add(self, strategy: Strategy) -> None:
        if not isinstance(strategy, Strategy):
            raise InvalidArgument(f"expected an instance of mlxrt.Strategy, not {strategy!r:.40}")
        name = getattr(strategy, "id", None)
        if not isinstance(name, str) or name in ("", *_SWITCHES):
            raise InvalidArgument("a strategy's id must be a string other than '', auto and off")
        try:
            entry = self._checked(strategy)
            twin = next((each for each in self.entries if each.id == name), None)
            if twin and twin.hashes != entry.hashes:
                raise InvalidArgument("that id is taken by another implementation or config")
            if twin:
                raise InvalidArgument("it is registered already")
            ids = [each.id for other in (*self.entries, entry) for each in other.certificates]
            taken = [each for each in ids if ids.count(each) > 1]
            if taken:
                raise InvalidArgument(f"the certificate id {taken[0]!r} is taken")
        except Exception as error:  # the declarations may be users' code
            raise InvalidArgument(f"strategy {name!r} cannot be registered: {error}") from error
        self.entries += (entry,)

    def remove(self, strategy: Strategy) -> None:
        self.entries = tuple(each for each in self.entries if each.strategy is not strategy)

    def grants(
        self, name: object, settings: Sampling, constrained: bool, floor: Exactness, named: object
    ) -> tuple[list[Grant], list[str]]:
        """The most exact certificates that fit, one a strategy, and why the others do not."""
        entries = self.entries
        if name not in (known := [*_SWITCHES, *(entry.id for entry in entries)]):
            raise _unknown(name, known)
        ids = [each.id for entry in entries for each in entry.certificates]
        if named is not None and named not in ids:
            raise InvalidArgument(f"no certificate is named {named!r:.40}; try {', '.join(ids)}")
        best: dict[Entry, Certificate] = {}
        reasons = []
        for entry in (each for each in entries if name in ("auto", each.id)):
            for each in entry.certificates:
                if isinstance(entry.strategy, ForcedTokens) and not constrained:
                    reasons.append("the request has no grammar")
                elif named not in (None, each.id):
                    reasons.append(f"{each.id} is not the certificate asked for")
                elif each.exactness < floor:
                    reasons.append(f"{each.id} is {each.exactness.name}, below {floor.name}")
                elif uncovered := objection(each, settings, constrained):
                    reasons.append(f"{each.id} does not cover {uncovered}")
                elif entry not in best or each.exactness > best[entry].exactness:
                    best[entry] = each
        top = max((each.exactness for each in best.values()), default=None)
        return [grant for grant in best.items() if grant[1].exactness == top], reasons

    def _checked(self, strategy: Strategy) -> Entry:
        capabilities = checked_names("capability", strategy.capabilities, CAPABILITIES)
        targets = checked_names("architecture", strategy.architectures)
        if targets and self._architecture not in targets:
            wanted = ", ".join(sorted(targets))
            raise InvalidArgument(f"it targets the architecture {wanted}, not {self._architecture}")
        if strategy.taps and not self._layer_count:
            raise InvalidArgument("it taps layers, which a pipeline keeps on other ranks")
        for layer in strategy.taps:
            if type(layer) is not int or not 0 <= layer < self._layer_count:
                last = self._layer_count - 1
                raise InvalidArgument(f"it taps layer {layer!r}, but the layers are 0 to {last}")
        if type(reserved := strategy.reserved_bytes) is not int or reserved < 0:
            raise InvalidArgument(f"reserved_bytes must be a count of bytes, not {reserved!r:.40}")
        certificates = tuple(strategy.certificates)
        for each in certificates:
            _check_certificate(each, capabilities)
        hashes = (strategy.implementation_hash, strategy.config_hash)
        taps = frozenset(strategy.taps)
        return Entry(strategy, strategy.id, hashes, certificates, capabilities, taps, reserved)


def _check_certificate(certificate: object, capabilities: Collection[str]) -> None:
    if not isinstance(certificate, Certificate):
        raise InvalidArgument(f"{certificate!r:.40} is not an mlxrt.Certificate")
    for needed in [certificate.shape] + ["host-compatible"] * ("host" in certificate.modes):
        if needed not in capabilities:
            raise InvalidArgument(f"certificate {certificate.id!r} needs the capability {needed!r}")


def _unknown(name: object, known: Collection[str]) -> InvalidArgument:
    if name == "draft-model":
        return InvalidArgument("speculation 'draft-model' needs draft_model= (--draft-model)")
    if name == "trained":
        return InvalidArgument("speculation 'trained' needs a model loaded with a trained drafter")
    return InvalidArgument(f"speculation must be one of {', '.join(known)}, not {name!r:.40}")
