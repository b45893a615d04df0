"""Responses that clients may come back to. They are kept in memory only, within a limit."""

from collections import OrderedDict
from dataclasses import dataclass, field

from mlxrt.server import limits

_OVERHEAD = 1024  # bytes of bookkeeping, about


@dataclass(eq=False)
class StoredResponse:
    """One turn. It holds only its own input, and shares the rest with the turns before it."""

    id: str
    previous: "StoredResponse | None"
    input: bytes = b""  # pickled, so that its size is known
    body: bytes = b""  # the response as it was sent
    item_ids: tuple[str, ...] = ()
    holders: int = field(default=0, init=False)  # the store, and the stored turns that follow it

    @property
    def size(self) -> int:
        return len(self.input) + len(self.body) + _OVERHEAD

    def conversation(self) -> list["StoredResponse"]:
        turns = [self]
        while previous := turns[-1].previous:
            turns.append(previous)
        return turns[::-1]


class ResponseStore:
    """Changed on the event loop only. The least recently used response goes first."""

    def __init__(self, limit: int = limits.STORED_BYTES) -> None:
        self.size = 0
        self._limit = limit
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._items: dict[str, StoredResponse] = {}

    def get(self, id: str) -> StoredResponse | None:
        if id in self._responses:
            self._responses.move_to_end(id)
        return self._responses.get(id)

    def with_item(self, item_id: str) -> StoredResponse | None:
        return self._items.get(item_id)

    def add(self, response: StoredResponse) -> None:
        """A conversation that is over the limit by itself is not kept, and evicts no other."""
        if sum(turn.size for turn in response.conversation()) > self._limit:
            return
        self._responses[response.id] = response
        self._items |= dict.fromkeys(response.item_ids, response)
        self._hold(response, 1)
        while self.size > self._limit:
            self.remove(next(iter(self._responses.values())))

    def remove(self, response: StoredResponse) -> None:
        del self._responses[response.id]
        for item_id in response.item_ids:
            del self._items[item_id]
        self._hold(response, -1)

    def _hold(self, turn: StoredResponse | None, change: int) -> None:
        """A turn counts, and holds the one before it, as long as anything holds it."""
        while turn:
            turn.holders += change
            if turn.holders != (change > 0):
                return
            self.size += change * turn.size
            turn = turn.previous
