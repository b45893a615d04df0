import pytest

import mlxrt
from mlxrt.api.stream import Mailbox


@pytest.mark.parametrize("late", [mlxrt.Chunk("late"), mlxrt.ModelClosed("late")])
def test_the_first_outcome_stands(late):
    mailbox = Mailbox()
    stream = mlxrt.Stream(mailbox, 1, lambda: None)
    for item in (mlxrt.Chunk("early"), mlxrt.GenerationError("the cause"), late):
        mailbox.put(item)
    assert next(stream).text == "early"
    for read in (stream.__next__, stream.result):
        with pytest.raises(mlxrt.GenerationError, match="the cause"):
            read()
