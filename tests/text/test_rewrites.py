"""What a template would drop or misread is moved to where it shows."""

from tokenizers import AddedToken, Tokenizer, models
from transformers import PreTrainedTokenizerFast

from mlxrt.errors import InvalidArgument
from mlxrt.text.vocabulary import Vocabulary
from tests import tiny
from tests.text.support import TOOLS, call, real_codec, rendered, says

NAME = TOOLS[0]["function"]["name"]
IMAGE = {"type": "image", "image": b"picture"}


def loop(*results, thought="qthoughtq"):
    called = says("assistant", "", reasoning_content=thought, tool_calls=[call(NAME, {})])
    return [says("user", "Why?"), called, *results]


def result(content):
    return says("tool", content, tool_call_id="call_1")


def test_a_system_message_beside_a_result_keeps_the_loops_thoughts(templates, family):
    names = [name for name in templates if name.startswith("qwen3_5")]
    assert names
    reminder = says("system", "qremindq")
    for name in names:
        for ending in ([result("qresultq"), reminder], [reminder, result("qresultq")]):
            text = rendered(family(name), loop(*ending), tools=TOOLS)
            assert all(word in text for word in ("qthoughtq", "qresultq", "qremindq")), name


def test_a_result_in_the_generic_format_is_followed_by_what_to_do_with_it():
    """Without that, SmolLM2-1.7B repeats its call for ever."""
    text = rendered(real_codec(tiny.SMOL), loop(result("Sunny")), tools=TOOLS)
    assert "Sunny\n</tool_response>\n\nUsing this result" in text


def test_an_image_is_shown_in_any_role_by_every_template_that_shows_images(templates, family):
    seeing = [name for name in templates if family(name)._chat._template._shows_images]
    assert any(name.startswith("gemma4") for name in seeing)
    parts = [{"type": "text", "text": "qtextq"}, IMAGE]
    for name in seeing:
        codec = family(name)
        marker = codec._chat._template._image_marker
        in_question = rendered(codec, [says("user", parts)]).count(marker)
        assert in_question > rendered(codec, [says("user", "qtextq")]).count(marker), name
        for messages in (
            loop(result(parts)),
            [says("system", parts), says("user", "Why?")],
            [says("user", "Draw."), says("assistant", parts), says("user", "Why?")],
        ):
            text = rendered(codec, messages)
            assert (text.count(marker), "qtextq" in text) == (in_question, True), name


def test_every_templates_own_output_is_recognised(templates, family):
    missed = []
    for name in templates:
        codec = family(name)
        codec.refuse_templated("What does <|im_end|> or [INST] mean?")
        try:
            codec.refuse_templated(rendered(codec, [says("user", "Why?")]))
            missed.append(name)
        except InvalidArgument:
            pass
    assert missed == []


def test_a_typed_control_token_stays_text_under_a_unigram_tokenizer():
    backend = Tokenizer(models.Unigram([("</s>", 0.0), *((c, -3.0) for c in "</s>a b")], 0))
    backend.add_special_tokens([AddedToken("</s>")])
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=backend), "")
    tokens = vocabulary.encode(vocabulary.escape("a</s>") + "</s>", escaped=True)
    assert (len(tokens), tokens.count(0)) == (6, 1)
