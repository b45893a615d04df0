"""Sessions and a chat's KV, to and from files. KV that does not match the model is recomputed."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxrt.api.checks import checked_tokens
from mlxrt.engine.calls import in_task
from mlxrt.engine.loop import Engine
from mlxrt.engine.sessions import HeldSession
from mlxrt.errors import ContextOverflow, StorageError
from mlxrt.grammar.matcher import Constraint
from mlxrt.kv.disk.file_format import Contents, StoredFile
from mlxrt.kv.prefix import Keys
from mlxrt.memory.ledger import Reservation
from mlxrt.memory.logits import Logits
from mlxrt.memory.sequence import SequenceState
from mlxrt.runtime.chat_file import adapter_in
from mlxrt.runtime.handle import EngineHandle
from mlxrt.runtime.spans import Span, SpanItem


def save_session(handle: EngineHandle, state: HeldSession, path: Path) -> None:
    async def gather(engine: Engine) -> Contents:
        state.check_open()
        await engine.sessions.refresh(state)
        contents = Contents(
            {"reply_start": state.reply_start, "grammar": state.grammar, "spans": []},
            {"tokens": np.array(state.tokens, np.int32)},
        )
        if state.adapter:
            contents.record["adapter"] = state.adapter.name
        for index, item in enumerate(state.mm_items):
            assert isinstance(item, SpanItem)
            arrays = item.arrays()
            contents.tensors |= {f"span.{index}.{name}": array for name, array in arrays.items()}
            place = [item.start, item.end, item.bidirectional, list(arrays)]
            contents.record["spans"].append(place)
        if state.logits and engine.store.exportable:
            logits = state.logits.batch[state.logits.row]
            contents.tensors["logits"] = np.array(logits.astype(mx.float32))
            contents.add_cache(engine.store, state.cache, _identity(handle, state))
        return contents

    contents = handle.call_with([state], gather)
    contents.record["vocabulary"] = _vocabulary(handle, contents.tensors["tokens"].tolist())
    contents.write(path, "session")


def load_session(handle: EngineHandle, path: Path) -> HeldSession:
    file = StoredFile(path, "session")
    tokens = file.vector("tokens", np.int32).tolist()
    if file.entry("vocabulary", str) != _vocabulary(handle, tokens):
        raise StorageError(f"{path} holds another tokenizer's tokens: open it with that model")
    if len(checked_tokens(tokens, handle.vocab_size)) > handle.context_length:
        raise ContextOverflow(len(tokens), handle.context_length)
    places = file.entry("spans", list[tuple[int, int, bool, list[str]]])
    mm_items = [_span(file, index, *place) for index, place in enumerate(places)]
    reply_start = file.entry("reply_start", int)
    grammar = file.entry("grammar", str | None)
    if not 0 <= reply_start <= len(tokens):
        raise file.damaged("its reply starts beyond its tokens")
    name = adapter_in(file)
    loaded = handle.engine.packed.adapters
    if name is not None and name not in loaded:
        raise StorageError(f"{path} uses the adapter {name!r}: load the model with it in adapters=")
    adapter = None if name is None else loaded[name]
    matcher = handle.grammars.matcher(Constraint(grammar), None) if grammar else None

    async def restore(engine: Engine) -> HeldSession:
        for item in mm_items:
            engine.packed.check_span(item.span())
        state = engine.sessions.open(tokens, mm_items, adapter)
        state.reply_start = reply_start
        state.grammar = grammar
        state.matcher = matcher
        with engine.sessions.closing_on_error(state):
            with engine.prefix_cache.using([state]):
                await _read_cache(engine, handle, file, state)
                if state.cache.length:
                    with suppress(StorageError):
                        state.logits = Logits(mx.array(file.vector("logits", np.float32))[None], 0)
            engine.prefix_cache.shrink(state)
        return state

    return handle.call_with([], restore)


def add_prefix(handle: EngineHandle, contents: Contents, keys: Keys) -> None:
    """Add as much KV for `keys` as the prefix cache still has."""

    def add(engine: Engine) -> None:
        if not engine.store.exportable:
            return
        with engine.prefix_cache.lend(keys) as lent:
            if lent:
                contents.tensors["keys"] = lent.keys()[: lent.cache.length]
                contents.add_cache(engine.store, lent.cache, handle.identity)

    handle.call(add)


def load_prefix(handle: EngineHandle, file: StoredFile) -> Keys | None:
    """Put the file's KV, if it is this model's and is whole, into the prefix cache."""
    try:
        keys = file.vector("keys", np.int64)
    except StorageError:
        return None

    async def restore(engine: Engine) -> None:
        state = SequenceState(keys.tolist(), engine.store.new())
        try:
            await _read_cache(engine, handle, file, state)
            engine.prefix_cache.release(state)
        except BaseException:
            engine.prefix_cache.free(state)
            raise

    handle.call_with([], restore)
    return keys


def _identity(handle: EngineHandle, state: SequenceState) -> str:
    """A cached prefix has its adapter in its keys, but a session's file has only tokens."""
    return f"{handle.identity} {state.adapter.fingerprint}" if state.adapter else handle.identity


async def _read_cache(
    engine: Engine, handle: EngineHandle, file: StoredFile, state: SequenceState
) -> None:
    """Give `state` the file's KV, if that suits and fits. Streams go on meanwhile."""
    memory = engine.memory

    def read() -> None:
        memory.update_store_limit()
        cache = file.cache(engine.store)
        if cache:
            memory.replace_cache(state, cache)

    if not file.has_cache(_identity(handle, state)):
        return
    fits = memory.reserve(state, Reservation(0, extra=file.nbytes))
    if fits:
        await in_task(read)


def _span(
    file: StoredFile, index: int, start: int, end: int, bidirectional: bool, names: list[str]
) -> SpanItem:
    arrays = {name: file.tensor(f"span.{index}.{name}") for name in names}
    embeddings = arrays.pop("embeddings", None)
    if embeddings is None:
        raise file.damaged("a span has no embeddings")
    positions = arrays.pop("positions", None)
    additions = {int(layer): array for layer, array in arrays.items()}
    return SpanItem(Span(start, end, embeddings, bidirectional, positions, additions))


def _vocabulary(handle: EngineHandle, tokens: list[int]) -> str:
    """A hash of what these ids mean, so that another tokenizer never reads them as other text."""
    tokenizer = handle.codec.hf_tokenizer
    pieces = [tokenizer.convert_ids_to_tokens(token) for token in sorted(set(tokens))]
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:32]
