"""The engine as seen from any thread."""

from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any, TypeVar

from mlxrt.api.sampling import Sampling
from mlxrt.engine.calls import Call
from mlxrt.engine.loop import Engine
from mlxrt.engine.sessions import HeldSession
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import EngineFailure, ModelClosed
from mlxrt.runtime.lifetime import Lifetime, refuse_on_engine_thread
from mlxrt.runtime.prepare import Preparer

T = TypeVar("T")


class EngineHandle:
    """Shared by a model and its chats, streams and sessions; the engine closes when all are gone.

    `identity` names everything that KV depends on besides its tokens.
    """

    def __init__(self, lifetime: Lifetime[Engine], preparer: Preparer, identity: str) -> None:
        self.identity = identity
        self.context = preparer.context
        self.vocab_size = preparer.vocab_size
        self.codec = preparer.codec
        self.grammars = preparer.grammars
        self._preparer = preparer
        self.lifetime = lifetime

    @property
    def engine(self) -> Engine:
        return self.lifetime.engine

    @property
    def context_length(self) -> int:
        return self.context.length

    def call(self, work: Callable[[Engine], T]) -> T:
        """Run `work` on the engine's thread, between steps, and wait for it."""

        async def run(engine: Engine) -> T:
            return work(engine)

        return self.call_with([], run)

    def call_with(
        self, sessions: Sequence[HeldSession], work: Callable[[Engine], Coroutine[Any, None, T]]
    ) -> T:
        """Run `work`, which may take steps and has `sessions` to itself, and wait for it.

        Ctrl-C cancels it, and is raised once the work has been undone.
        """
        refuse_on_engine_thread()
        engine_thread().check_serving()
        call = Call(sessions, lambda: work(self.engine))

        def start() -> None:
            try:
                self.engine.start_call(call)
            except ModelClosed as error:
                call.fail(error)

        engine_thread().post(start)
        try:
            return call.answer.result()
        finally:
            if not call.answer.done():
                call.is_cancelled = True
                wait([call.answer])

    def wait_for(self, session: HeldSession) -> None:
        """Return once the calls that have been sent for a session have ended, or its model has."""

        async def nothing(engine: Engine) -> None:
            pass

        if not engine_thread().is_current:
            with suppress(ModelClosed, EngineFailure):
                self.call_with([session], nothing)

    def post(self, work: Callable[[Engine], object]) -> None:
        self.lifetime.post(work)

    def close(self) -> None:
        self.lifetime.close()

    def settings(self, sampling: Sampling) -> Sampling:
        return self._preparer.settings(sampling)
