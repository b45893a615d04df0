"""What mlxrt does with each key of a checkpoint's settings files, so that none is passed over.

The tests hold each table against the keys that the file's own library reads.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxrt.errors import LoadError


@dataclass(frozen=True)
class KnownKeys:
    """The keys of one file. A key whose value is null is not set."""

    honoured: Collection[str] = ()
    inert: Collection[str] = ()  # they cannot change what the model gives
    # Each with the values at which it does nothing.
    refused: Mapping[str, Collection[object]] = field(default_factory=dict)

    def __contains__(self, key: object) -> bool:
        return key in self.honoured or key in self.inert or key in self.refused

    def refused_in(self, settings: Mapping[str, Any]) -> list[str]:
        """The keys that ask for something that mlxrt does not do."""
        given = [key for key in self.refused if settings.get(key) is not None]
        return [key for key in given if settings[key] not in self.refused[key]]

    def unknown_in(self, settings: Mapping[str, Any]) -> list[str]:
        """The keys that are in no list. A library saves a feature that is off as a false value."""
        return [key for key, value in settings.items() if value and key not in self]

    def check(self, settings: Mapping[str, Any], what: str, cure: str) -> None:
        """Refuse, by name, a key that is refused or unknown. `what` names the file."""
        for key in self.refused_in(settings):
            raise LoadError(
                f"{what} has {key} = {settings[key]!r:.60}, which mlxrt cannot run: {cure}"
            )
        for key in self.unknown_in(settings):
            raise LoadError(
                f"{what} has {key} = {settings[key]!r:.60}, which mlxrt does not know, and which "
                f"may change the output: upgrade mlxrt, or {cure}"
            )
