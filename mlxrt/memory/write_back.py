"""The prefix cache's files: which finished sequences are written, and which are worth a read."""

from collections.abc import Iterable
from dataclasses import replace

from mlxrt.kv.disk.prefixes import DiskPrefixes, PrefixFile, PrefixWrite
from mlxrt.kv.prefix import Keys
from mlxrt.kv.snapshots import MAX_SNAPSHOTS
from mlxrt.memory.ledger import Reservation
from mlxrt.memory.manager import MemoryManager
from mlxrt.memory.sequence import SequenceState
from mlxrt.system.tasks import Task

WORTH_READING = 32  # tokens
# A file holds a whole prefix. With this, a conversation that grows writes at most twice its size.
REWRITE_GROWTH = 8


class WriteBack:
    """Without a `disk` it does nothing."""

    def __init__(self, memory: MemoryManager, disk: DiskPrefixes | None) -> None:
        self.disk = disk
        self.writes: dict[SequenceState, PrefixWrite] = {}  # oldest first
        self.unsaved: dict[SequenceState, Keys] = {}
        self._memory = memory

    @property
    def has_written(self) -> bool:
        """Whether a write has ended since the last `collect`."""
        oldest = next(iter(self.writes.values()), None)
        return oldest is not None and oldest.done

    def add(self, sequence: SequenceState, keys: Keys) -> None:
        """It is to be written before it is evicted."""
        if self.disk:
            self.unsaved[sequence] = keys

    def save(self, sequence: SequenceState) -> None:
        """Its memory is wanted: begin to write it, unless a file has nearly all of it."""
        keys = self.unsaved.pop(sequence, None)
        if keys is not None and self._share_on_disk(keys) <= 1 - 1 / REWRITE_GROWTH:
            self._write(sequence, keys)

    def save_oldest(self, oldest_first: Iterable[SequenceState], nbytes: int) -> bool:
        """Whether a file is still being written, of the sequences that hold that many bytes."""
        for sequence in oldest_first:
            if nbytes <= 0:
                break
            self.save(sequence)
            if sequence in self.writes:
                return True
            nbytes -= sequence.reserved_bytes
        return False

    def save_and_wait(self, sequence: SequenceState) -> None:
        self.save(sequence)
        self.finish(sequence)

    def save_while_idle(self) -> None:
        """Against a crash, begin to write those of which the files have next to nothing."""
        for sequence, keys in list(self.unsaved.items()):
            if self._share_on_disk(keys) <= 1 / REWRITE_GROWTH:
                self._write(sequence, self.unsaved.pop(sequence))

    def collect(self) -> None:
        while self.has_written:
            self.finish(next(iter(self.writes)))

    def finish(self, sequence: SequenceState) -> None:
        """Wait for its file. This holds up the steps."""
        if sequence in self.writes:
            self.writes.pop(sequence).finish()

    def cancel(self, sequence: SequenceState) -> None:
        self.unsaved.pop(sequence, None)
        if sequence in self.writes:
            self.writes.pop(sequence).cancel()

    def read(
        self, sequence: SequenceState, keys: Keys, limit: int, reserved: Reservation
    ) -> Task[None] | None:
        """A task that gives the sequence a longer prefix, if a file has one and there is room."""
        if self.disk is None:
            return None
        length, file = self.disk.find(keys, limit)
        in_memory = sequence.cache.length
        least = max(in_memory + 1, min(in_memory + WORTH_READING, limit, 2 * in_memory))
        if file is None or length < least:
            return None
        fits = self._memory.reserve(sequence, self._room_to_read(file, in_memory, reserved))
        if not fits:
            return None
        return Task(lambda: self._read(file, sequence, length, reserved), lane=self.disk)

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _share_on_disk(self, keys: Keys) -> float:
        assert self.disk
        return self.disk.find(keys, len(keys))[0] / len(keys)

    def _write(self, sequence: SequenceState, keys: Keys) -> None:
        assert self.disk
        self.writes[sequence] = self.disk.write(keys, sequence.cache)

    def _room_to_read(self, file: PrefixFile, in_memory: int, reserved: Reservation) -> Reservation:
        """The file's KV goes into the sequence's own room, and may be longer than it needs."""
        store = self._memory.store
        surplus = max(store.bytes_for(file.length) - store.bytes_for(reserved.tokens), 0)
        snapshots = min(len(file.cuts or ()), MAX_SNAPSHOTS) * store.snapshot_bytes
        return replace(reserved, shared=0).plus(surplus + snapshots + store.bytes_for(in_memory))

    def _read(
        self, file: PrefixFile, sequence: SequenceState, length: int, reserved: Reservation
    ) -> None:
        assert self.disk
        memory = self._memory
        memory.update_store_limit()
        cache = self.disk.read(file)
        if cache:
            memory.store.cut(cache, sequence.reusable(cache, length))
            memory.replace_cache(sequence, cache)
        memory.reserve(sequence, replace(reserved, scratch=0, shared=sequence.cache.prefix.length))
