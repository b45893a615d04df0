"""The engine as seen from any thread."""

import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from mlxrt.engine.core import Engine
from mlxrt.engine.session_calls import SessionCall
from mlxrt.engine.session_ops import HeldSession
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import InvalidArgument, ModelClosed
from mlxrt.local.prepare import Preparer
from mlxrt.sampling.settings import Sampling

T = TypeVar("T")


class EngineHandle:
    """Shared by a model and its chats, streams and sessions; the engine closes when all are gone.

    `identity` names everything that KV depends on besides its tokens.
    """

    def __init__(
        self, engine: Engine, preparer: Preparer, identity: str, shut_down: Callable[[], None]
    ) -> None:
        self.identity = identity
        self.context_length = preparer.context_length
        self.vocab_size = preparer.vocab_size
        self.codec = preparer.codec
        self.grammars = preparer.grammars
        self._preparer = preparer
        self._engine: Engine | None = engine
        self._closing = threading.Lock()
        self._shut_down = weakref.finalize(self, engine_thread().post, shut_down)
        self._shut_down.atexit = False

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ModelClosed("the model is closed")
        return engine

    def call(self, work: Callable[[Engine], T]) -> T:
        """Run `work` on the engine's thread, between steps, and wait for it."""
        refuse_on_engine_thread()
        return engine_thread().call(lambda: self.engine.attempt(partial(work, self.engine)))

    def call_with(
        self, sessions: Sequence[HeldSession], work: Callable[[Engine], Coroutine[Any, None, T]]
    ) -> T:
        """Run `work`, which may take steps and has `sessions` to itself, and wait for it."""
        refuse_on_engine_thread()
        engine_thread().check_serving()
        call = SessionCall(sessions, lambda: work(self.engine))

        def start() -> None:
            try:
                self.engine.start_call(call)
            except ModelClosed as error:
                call.fail(error)

        engine_thread().post(start)
        return call.answer.result()

    def call_if_open(self, work: Callable[[Engine], object]) -> None:
        engine_thread().call_unless_exiting(lambda: self._engine and work(self._engine))

    def post(self, work: Callable[[Engine], object]) -> None:
        """Queue `work`, unless the model closes first."""
        engine_thread().post(lambda: self._engine and work(self._engine))

    def close(self) -> None:
        refuse_on_engine_thread()
        with self._closing:
            if self._engine:
                engine_thread().call_unless_exiting(self._let_go)
                self._shut_down()
                engine_thread().call_unless_exiting(lambda: None)  # wait for it

    def settings(self, sampling: Sampling) -> Sampling:
        return self._preparer.settings(sampling)

    def _let_go(self) -> None:
        self._engine = None
        self._preparer.close()


def refuse_on_engine_thread() -> None:
    if engine_thread().is_current:
        raise InvalidArgument(
            "a sampler or strategy cannot call the model: it would wait for itself"
        )
