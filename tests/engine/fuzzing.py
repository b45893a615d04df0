"""The `stored-files` target of tools/fuzz.py: damaged chats, sessions and prefixes."""

import atexit
import functools
import json
import shutil
import tempfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import mlxrt
from mlxrt.kv.disk.prefixes import DiskPrefixes
from tests.engine.support import FULL, GREEDY, RECURRENT, SLIDING, engine_of, greedy, ids
from tests.tiny import write_checkpoint

PROMPT = ids(1, 60)
ODD = [None, True, -1, 0, 1, 59, 10**6, 10**30, 0.5, "", "x", [], [[]], [0], {}, {"array": "0"}]
TYPES = {"F32": "I32", "I32": "F32", "I64": "F64", "U8": "F8_E4M3", "U16": "BF16"}


def use_chat(model, path):
    chat = model.load_chat(path, **greedy(2))
    return chat.messages, chat.send("and?").tokens


def use_session(model, path):
    with model.load_session(path) as session:
        model.decode([mlxrt.DecodeInput(session, session.pending.token, GREEDY)])
        session.rewind(3)
        return session.tokens, int(session.pending.logits.argmax())


def use_prefix(model, path):
    def look_at_the_folder_anew(engine):
        identity = model._backend.identity
        engine.prefix_cache._files.disk = DiskPrefixes(
            path.parent, 10**9, engine.store, identity, lambda: None
        )
        engine.prefix_cache._files.save = lambda *_, **__: None

    model._backend.call(look_at_the_folder_anew)
    try:
        return model.generate(PROMPT, **greedy(2)).tokens
    finally:
        engine_of(model).prefix_cache._files.disk = None


USES = {"chat": use_chat, "session": use_session, "prefix": use_prefix}


@functools.cache
def originals(architecture):
    """A model, and for each kind of file its path, its bytes and what using it gives."""
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    folder = write_checkpoint(root / "model", architecture)
    options = {"progress": False, "speculation": "off"}
    with mlxrt.load(folder, cache_dir=root / "cache", **options) as model:
        model.generate(PROMPT, **greedy(2))
    paths = {"chat": root / "chat", "session": root / "session"}
    [paths["prefix"]] = (root / "cache").iterdir()
    with mlxrt.load(folder, **options) as model, model.session() as session:
        chat = model.chat(system="Be brief.", **greedy(2))
        chat.send("hello")
        chat.save(paths["chat"], kv=True)
        span = mlxrt.Span(2, 4, np.ones((2, 64)))
        model.prefill({session: PROMPT}, spans={session: [span]} if architecture == FULL else None)
        session.constrain(regex="[a-z ]+")
        session.save(paths["session"])
    model = mlxrt.load(folder, prefix_cache_limit=0, **options)
    return model, {
        kind: SimpleNamespace(path=path, data=path.read_bytes(), result=USES[kind](model, path))
        for kind, path in paths.items()
    }


def change_somewhere(rng, tree):
    """Remove or replace one value, at any depth."""
    while True:
        key = rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if not (isinstance(tree[key], dict | list) and tree[key] and rng.random() < 0.85):
            break
        tree = tree[key]
    if rng.random() < 0.2:
        del tree[key]
    else:
        tree[key] = rng.choice(ODD)


def damaged(rng, data):
    """The bytes, and whether the checksums were made to fit: then the file means something else."""
    end = 8 + int.from_bytes(data[:8], "little")
    header, how = json.loads(data[8:end]), rng.randrange(8)
    metadata = header["__metadata__"]
    entry = header[rng.choice(sorted(header.keys() - {"__metadata__"}))]
    if how == 0:
        return data[: rng.randrange(len(data))], False
    if how == 1:
        at = rng.randrange(rng.choice([end, len(data)]))
        return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :], False
    if how == 2:
        change_somewhere(rng, header)
    elif how == 3:
        entry["dtype"] = TYPES.get(entry["dtype"], "U8")
    elif how == 4:
        entry["shape"] = rng.choice([[1, *entry["shape"]], entry["shape"][::-1]])
    else:
        change_somewhere(rng, record := json.loads(metadata["record"]))
        metadata["record"] = json.dumps(record)
        checksum = {"": zlib.crc32(metadata["record"].encode())}
        metadata["checksums"] = json.dumps(json.loads(metadata["checksums"]) | checksum)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:], how > 4


def trial(rng, architectures=(FULL, SLIDING, RECURRENT)):
    """A damaged file gives the same result, or a clear refusal. It never faults the engine."""
    model, files = originals(rng.choice(architectures))
    kind = rng.choice(list(files))
    file, faults = files[kind], model.stats().faults
    data, is_forged = damaged(rng, file.data)
    file.path.write_bytes(data)
    try:
        result = USES[kind](model, file.path)
    except mlxrt.GenerationError as error:  # a forged session's tokens need not suit its grammar
        assert is_forged and str(error).startswith("the grammar failed"), error
    except mlxrt.EngineFailure:
        raise
    except mlxrt.MlxrtError as error:
        assert kind != "prefix", error
        assert is_forged or isinstance(error, mlxrt.StorageError | mlxrt.InvalidArgument), error
    else:
        assert is_forged or result == file.result
    assert model.stats().faults == faults
