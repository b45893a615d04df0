"""An engine, from its start until it is closed, dropped or unloaded."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from mlxrt.api.backend import Unloaded
from mlxrt.engine.loop import Engine
from mlxrt.engine.retrieval_loop import RetrievalEngine
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import InvalidArgument, ModelClosed

E = TypeVar("E", Engine, RetrievalEngine)


class Lifetime(Generic[E]):
    """`shut_down` closes the engine and frees its memory, on the engine's thread."""

    def __init__(self, engine: E, shut_down: Callable[[], None]) -> None:
        self.was_unloaded = False
        self._engine: E | None = engine
        self._shut_down = shut_down
        self._closing = threading.Lock()
        self._counting = threading.Lock()
        self._users = 0
        self._finaliser: weakref.finalize[..., Lifetime[E]] = weakref.finalize(
            self, engine_thread().post, shut_down
        )
        self._finaliser.atexit = False

    @property
    def engine(self) -> E:
        engine = self._engine
        if engine is None:
            raise Unloaded() if self.was_unloaded else ModelClosed("the model is closed")
        return engine

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Put off an unload, which could not free the weights that this thread refers to."""
        with self._counting:
            self._users += 1
        try:
            yield
        finally:
            with self._counting:
                self._users -= 1

    def post(self, work: Callable[[E], object]) -> None:
        """Queue `work`, unless the model closes first."""
        engine_thread().post(lambda: self._engine and work(self._engine))

    def allow_unloading(self) -> None:
        """Let the arbiter close it. That is posted, as no step may be under way."""
        self.engine.place.unload = lambda: engine_thread().post(self._unload)

    def close(self) -> None:
        refuse_on_engine_thread()
        with self._closing:
            engine_thread().call_unless_exiting(self._close)

    def _unload(self) -> None:
        with self._counting:
            if self._engine is None or self._users or self._engine.is_running:
                return  # the arbiter will ask again
            self.was_unloaded = True
            self._engine.hand_back()
            self._engine = None
        self._close()

    def _close(self) -> None:
        self._engine = None
        was_open = self._finaliser.detach()
        if was_open:
            self._shut_down()


def refuse_on_engine_thread() -> None:
    if engine_thread().is_current:
        raise InvalidArgument(
            "a sampler or strategy cannot call the model: it would wait for itself"
        )
