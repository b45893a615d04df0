"""Reads a conversation's next prompt while its user types.

Many templates write earlier turns another way once a user speaks again, for one without their
thoughts. All from the first such place would then be computed while the user waits.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlxrt.api.reply import Begun, Reply
from mlxrt.api.stream import Mailbox
from mlxrt.engine.spec import RequestSpec
from mlxrt.kv.prefix import common_length
from mlxrt.runtime.prepare import Preparer

PAUSE_SECONDS = 0.5  # a program sends its next turn sooner, and should find the engine free


def after_a_pause(
    mailbox: Mailbox, spec: RequestSpec, method: Callable[[RequestSpec, Reply], None]
) -> None:
    """Call `method` on another thread, if the request ends in a reply that a user would answer."""
    # Neither may keep a model's weights alive.
    weak_method = weakref.WeakMethod(method)
    spec = replace(spec, drafting=None)

    def warm(reply: Reply) -> None:
        living = weak_method()
        if living:
            living(spec, reply)

    def on_end() -> None:
        reply = mailbox.outcome
        if isinstance(reply, Reply) and reply.finish_reason in ("stop", "length"):
            timer = threading.Timer(PAUSE_SECONDS, warm, [reply])
            timer.daemon = True
            with suppress(RuntimeError):  # the interpreter is exiting
                timer.start()

    mailbox.on_end(on_end)


def next_turn(preparer: Preparer, spec: RequestSpec, reply: Reply) -> RequestSpec:
    """A request that reads all that the next prompt will have, whatever the user says."""
    options = replace(spec.options, images=(), max_tokens=0, priority="batch", prompt_logprobs=None)
    history = [*spec.messages, reply.message]
    limit = preparer.context.length
    (prompt, mm_items), (other, _) = (
        preparer.tokenize([*history, {"role": "user", "content": text}], options, limit)
        for text in ("a", "?")
    )
    # The last token in common may yet merge with what the user types.
    length = common_length(np.array(prompt.tokens), np.array(other.tokens)) - 1
    boundaries = tuple(end for end in prompt.boundaries if end <= length)
    prompt = replace(prompt, tokens=prompt.tokens[:length], boundaries=boundaries)
    return replace(
        spec,
        prompt=prompt,
        mm_items=mm_items,
        options=options,
        max_tokens=0,
        matcher=None,
        reader=preparer.codec.reader(prompt, stop=(), constrained=False),
        thought=None,
        streaming=False,
        begun=Begun(),
    )
