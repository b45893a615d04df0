"""A table job's finished rows, kept on disk: they wait there for their turn, and outlive a kill.

The file is an SQLite database, whose `user_version` is the format's version. In version 1,
`settings` has a name and a JSON value for each thing that all replies depend on, and `results`
has each row's result under a digest of its index and cells, so a changed row is answered again.
A setting whose name starts with "content of " is a digest of files. It is compared only if both
the journal and the job have it.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from mlxrt.errors import InvalidArgument, StorageError
from mlxrt.tables.rows import Record, Row

VERSION = 1
_CONTENT = "content of "
_TABLES = f"""
    BEGIN;
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
    CREATE TABLE results (key BLOB PRIMARY KEY, failed INTEGER, result TEXT) WITHOUT ROWID;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_FIRST_IF_READY = """
    SELECT queue.rowid, line, fields, result FROM queue JOIN results USING (key)
    WHERE queue.rowid = (SELECT min(rowid) FROM queue)
"""


def path_for(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM results").fetchone()[0])

    def __contains__(self, key: bytes) -> bool:
        query = "SELECT 1 FROM results WHERE key = ?"
        return bool(self._database.execute(query, (key,)).fetchall())

    def queue(self, index: int, row: Row) -> bytes:
        """Hold a row until it, and each one before it, has a result. Returns its key."""
        fields = json.dumps(row.fields)
        key = hashlib.sha256(f"{index} {row.problem is None} {fields}".encode()).digest()
        self._database.execute("INSERT INTO queue VALUES (?, ?, ?)", (key, row.line, fields))
        return key

    def ready(self) -> Iterator[tuple[Row, Record]]:
        """Take the rows whose turn has come from the queue, with their results."""
        while found := self._database.execute(_FIRST_IF_READY).fetchall():
            [(place, line, fields, result)] = found
            self._database.execute("DELETE FROM queue WHERE rowid = ?", (place,))
            yield Row(line, json.loads(fields)), json.loads(result)

    def put(self, key: bytes, result: Record) -> None:
        values = (key, "error" in result, json.dumps(result, default=list))
        self._database.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", values)

    def begin(self, path: Path | None, settings: Record, contents: Mapping[str, str]) -> None:
        """Forget the rows that failed, and refuse to mix two jobs' replies."""
        database = self._database
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if not version:
            database.executescript(_TABLES)
        elif version > VERSION:
            raise StorageError(f"{path} is of version {version}: update mlxrt to go on with it")
        now = {name: json.dumps(value, default=str) for name, value in settings.items()}
        before = dict(database.execute("SELECT name, value FROM settings"))
        digests = {name: before.pop(name) for name in list(before) if name.startswith(_CONTENT)}
        database.execute("BEGIN")
        database.execute("DELETE FROM results WHERE failed")
        if len(self) and (changed := now.items() ^ before.items()):
            name = min(changed)[0]
            raise InvalidArgument(
                f"{path} is from a job whose {name} was {before.get(name, 'not given'):.100}; "
                "give the same flags to go on, or delete it and its output to start again"
            )
        for name, content in contents.items():
            digest = json.dumps(content)
            if len(self) and digests.get(_CONTENT + name, digest) != digest:
                raise InvalidArgument(
                    f"the {name} has changed since {path} was begun; put it back to go on, or "
                    "delete that file and its output to start again"
                )
            digests[_CONTENT + name] = digest
        database.execute("DELETE FROM settings")
        database.executemany("INSERT INTO settings VALUES (?, ?)", (now | digests).items())
        database.execute("COMMIT")
        database.execute("CREATE TEMP TABLE queue (key BLOB, line INTEGER, fields TEXT)")


@contextmanager
def opened(path: Path | None, settings: Record, contents: Mapping[str, str]) -> Iterator[Journal]:
    """The journal at `path`, for this process alone; or a temporary one."""
    try:
        with closing(sqlite3.connect(path or "", timeout=0, isolation_level=None)) as database:
            # A commit is then one append, with no wait for the disk, and a kill cannot tear it.
            for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = 1"):
                database.execute(f"PRAGMA {pragma}")
            journal = Journal(database)
            journal.begin(path, settings, contents)
            yield journal
    except sqlite3.Error as error:
        busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
        cause = "another job is using it" if busy else error
        raise StorageError(f"cannot use {path or 'a temporary file'}: {cause}") from error
