"""Sessions and a chat's KV, to and from files. KV that does not match the model is recomputed."""

import hashlib
import json
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxrt.api.options import checked_tokens
from mlxrt.engine.core import Engine
from mlxrt.engine.session_ops import HeldSession
from mlxrt.errors import ContextOverflow, StorageError
from mlxrt.kv.files import Contents, StoredFile
from mlxrt.kv.prefix import Keys
from mlxrt.local.chat_file import adapter_in
from mlxrt.local.handle import EngineHandle
from mlxrt.local.spans import Span, SpanInsert
from mlxrt.memory.ledger import Reservation
from mlxrt.memory.logits import Logits
from mlxrt.memory.sequence import SequenceState
from mlxrt.sampling.grammar import Constraint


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
        for index, insert in enumerate(state.inserts):
            assert isinstance(insert, SpanInsert)
            arrays = insert.arrays()
            contents.tensors |= {f"span.{index}.{name}": array for name, array in arrays.items()}
            place = [insert.start, insert.end, insert.bidirectional, list(arrays)]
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
    inserts = [_span(file, index, *place) for index, place in enumerate(places)]
    reply_start, grammar = file.entry("reply_start", int), file.entry("grammar", str | None)
    if not 0 <= reply_start <= len(tokens):
        raise file.damaged("its reply starts beyond its tokens")
    name = adapter_in(file)
    loaded = handle.engine.packed.adapters
    if name is not None and name not in loaded:
        raise StorageError(f"{path} uses the adapter {name!r}: load the model with it in adapters=")
    adapter = None if name is None else loaded[name]
    matcher = handle.grammars.matcher(Constraint(grammar), None) if grammar else None

    def restore(engine: Engine) -> HeldSession:
        for insert in inserts:
            engine.packed.check_span(insert.span())
        state = engine.sessions.open(tokens, inserts, adapter)
        state.reply_start, state.grammar, state.matcher = reply_start, grammar, matcher
        if _restore_cache(engine, handle, file, state):
            try:
                state.logits = Logits(mx.array(file.vector("logits", np.float32))[None], 0)
            except StorageError:
                state.logits = None
            engine.sessions.park(state)
        return state

    return handle.call(restore)


def add_prefix(handle: EngineHandle, contents: Contents, keys: Keys) -> None:
    """Add as much KV for `keys` as the prefix cache still has."""

    def gather(engine: Engine) -> None:
        engine.pause()
        common, source = engine.ledger.prefix_cache.closest(keys)
        if source is None or not engine.store.exportable:
            return
        cache = source.cache
        if cache.length > common + 1:  # more than an end token: another conversation's turns
            if engine.ledger.budget.free < cache.nbytes or not (length := cache.reusable(common)):
                return
            cache = engine.store.fork(cache, length)
        contents.tensors["keys"] = source.keys()[: cache.length]
        contents.add_cache(engine.store, cache, handle.identity)
        if cache is not source.cache:
            engine.store.release(cache)

    handle.call(gather)


def load_prefix(handle: EngineHandle, file: StoredFile) -> Keys | None:
    """Put the file's KV, if it is this model's and is whole, into the prefix cache."""
    try:
        keys = file.vector("keys", np.int64)
    except StorageError:
        return None

    def restore(engine: Engine) -> None:
        state = SequenceState(keys.tolist(), engine.store.new())
        _restore_cache(engine, handle, file, state)
        engine.reuse.keep(state)

    handle.call(restore)
    return keys


def _identity(handle: EngineHandle, state: SequenceState) -> str:
    """A cached prefix has its adapter in its keys, but a session's file has only tokens."""
    return f"{handle.identity} {state.adapter.fingerprint}" if state.adapter else handle.identity


def _restore_cache(
    engine: Engine, handle: EngineHandle, file: StoredFile, state: SequenceState
) -> bool:
    if not file.has_cache(_identity(handle, state)):
        return False
    reserved = engine.ledger.reserve(state, Reservation(0, file.nbytes))
    if reserved and (cache := file.cache(engine.store)):
        engine.ledger.replace_cache(state, cache)
        return True
    engine.ledger.drop(state)
    return False


def _span(
    file: StoredFile, index: int, start: int, end: int, bidirectional: bool, names: list[str]
) -> SpanInsert:
    arrays = {name: file.tensor(f"span.{index}.{name}") for name in names}
    if (embeddings := arrays.pop("embeddings", None)) is None:
        raise file.damaged("a span has no embeddings")
    positions = arrays.pop("positions", None)
    additions = {int(layer): array for layer, array in arrays.items()}
    return SpanInsert(Span(start, end, embeddings, bidirectional, positions, additions))


def _vocabulary(handle: EngineHandle, tokens: list[int]) -> str:
    """A hash of what these ids mean, so that another tokenizer never reads them as other text."""
    tokenizer = handle.codec.hf_tokenizer
    pieces = [tokenizer.convert_ids_to_tokens(token) for token in sorted(set(tokens))]
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:32]
