import mlx.core as mx
import mlx_lm
import pytest

from mlxrt.checkpoints.finding import locate
from tests import tiny
from tests.engine.support import greedy, stock_greedy

STORY = (
    "The harbour town woke slowly. Fishermen mended their nets on the quay, the baker carried "
    "warm loaves up the hill, and the ferry waited for the tide to turn before it left for the "
    "islands, where the schoolteacher and her twelve pupils were expecting a parcel of books."
)


def stock_float32(name):
    module, _ = mlx_lm.load(locate(name).path)
    module.set_dtype(mx.float32)
    return module


@pytest.mark.slow
def test_eight_ragged_prompts_give_mlx_lms_greedy_tokens(load):
    model, module = load(tiny.SMOL, dtype="float32"), stock_float32(tiny.SMOL)
    story = model.encode(STORY)
    prompts = [story[start:][:length] for start, length in enumerate((2, 50, 5, 17, 9, 33, 3, 24))]
    replies = model.generate_many(prompts, **greedy(6))
    assert [reply.tokens for reply in replies] == [stock_greedy(module, p, 6) for p in prompts]
    assert max(step.decode_rows for step in model.stats().recent) == 8


def test_gpt2_gives_mlx_lms_greedy_text(load):
    model, module = load(tiny.GPT2, dtype="float32"), stock_float32(tiny.GPT2)
    prompts = ["The capital of France is", STORY[:90]]
    for prompt, reply in zip(prompts, model.generate_many(prompts, **greedy(8)), strict=True):
        assert reply.text == model.detokenize(stock_greedy(module, model.encode(prompt), 8))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_4_bit_conversion_gives_mlx_lms_greedy_text(load, tmp_path):
    folder = tmp_path / "4-bit"
    mlx_lm.convert(str(locate(tiny.SMOL).path), str(folder), quantize=True, dtype="float32")
    model, (module, _) = load(folder), mlx_lm.load(folder)
    prompts = ["One, two,", "Paris is"]
    replies = model.generate_many(prompts, **greedy(4, raw=True))
    assert model.info.quantization
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.text == model.detokenize(stock_greedy(module, model.encode(prompt), 4))
