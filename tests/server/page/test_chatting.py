"""Chatting on the page, in headless Chromium, against a real server."""

import base64
import io
import re

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.conftest import KEY
from tests.server.page.user import (
    ask,
    button,
    contents,
    converse,
    exactly,
    expect_thread,
    reload,
    reply,
    send,
)
from tests.server.process import serve
from tests.server.steering import words
from tests.vision import seeing

HOSTILE = """\
<script>window.broken = 1</script><img src=x onerror="window.broken = 1">
**bold** [run](javascript:alert(1)) ![picture](http://127.0.0.1:9/a.png)"""


def give_key(page, key):
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.type(key + "\n")


def test_the_files_need_no_key_and_carry_the_policy(several):
    address = several.url + "/"
    for method, path in (("GET", ""), ("HEAD", ""), ("GET", "static/chat.js")):
        response = httpx.request(method, address + path, trust_env=False)
        assert response.status_code == 200
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert "trusted-types 'none'" in policy
    for path in ("static/gone.js", "static/..%2Fpage.py"):
        assert httpx.get(address + path, trust_env=False).status_code == 404


def test_it_asks_until_the_key_is_right_and_remembers_it(visit, several):
    page = visit(several.url)
    give_key(page, "wrong")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    give_key(page, KEY)
    page.reload()
    expect(page.locator("#model option")).to_have_count(3)


def test_markup_from_the_model_or_the_user_stays_text(page):
    ask(page, "<b>mine</b>", regex=exactly(HOSTILE), max_tokens=500)
    expect(page.locator(".user")).to_have_text("<b>mine</b>")
    expect(page.locator(".answer")).to_contain_text(HOSTILE.split("\n")[0])
    tags = page.locator(".answer *").evaluate_all(
        "nodes => nodes.map(node => node.href ?? node.tagName)"
    )
    assert tags == ["P", "STRONG", "http://127.0.0.1:9/a.png"]
    assert page.evaluate("window.broken") is None


def test_a_reply_streams_shows_in_the_engine_view_and_stops(page):
    send(page, "Go on", regex="[a-z ]+", ignore_eos=True, max_tokens=10**6)
    expect(page.locator(".answer")).to_contain_text(re.compile(r"\w"))
    expect(page.locator("#requests")).to_have_text("1 / 0")
    expect(page.locator(".decode span")).to_contain_text("last 1")
    page.keyboard.press("Escape")
    expect(page.locator("footer")).to_have_text("Stopped")
    expect(page.locator("#state")).to_have_text("idle")
    partial = page.locator(".answer").text_content()
    messages = ask(page, "Next", max_tokens=2)["messages"]
    assert [message["content"].strip() for message in messages] == [
        "Go on",
        partial.strip(),
        "Next",
    ]
    expect(page.locator("footer").last).to_contain_text(
        re.compile(r"[1-9]\d* of \d+ prompt tokens")
    )
    expect(page.locator("#hits")).to_have_text(re.compile(r"[1-9]\d*%"))
    expect(page.locator("#memory")).to_have_text(re.compile(r"[\d.]+ .iB of [\d.]+ GiB"))
    page.get_by_role("button", name="New chat").press("Enter")
    assert len(ask(page, "Afresh", max_tokens=2)["messages"]) == 1


def test_the_chosen_models_reasoning_is_shown_apart(page):
    page.get_by_label("Model").select_option(index=1)
    page.locator("#message").focus()
    assert "thinker" in ask(page, "Think", max_tokens=8)["model"]
    expect(page.locator("details[open] div")).not_to_be_empty()
    expect(page.locator(".answer")).to_be_empty()
    expect(page.locator("footer")).to_contain_text("cut at the token limit")


def test_images_are_attached_pasted_and_removed(page):
    first, second = (seeing.picture(seed) for seed in (1, 2))
    paste = """(box, bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
        box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.locator("#message").evaluate(paste, list(first))
    expect(page.get_by_role("alert")).to_contain_text("cannot see")
    page.get_by_label("Model").select_option(index=2)
    expect(page.get_by_role("alert")).to_be_hidden()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach image").press("Enter")
    chooser.value.set_files([{"name": "a.png", "mimeType": "image/png", "buffer": first}] * 2)
    removers = page.get_by_role("button", name="Remove image")
    expect(removers).to_have_count(2)
    removers.first.press("Enter")
    page.locator("#message").evaluate(paste, list(second))
    expect(removers).to_have_count(2)
    *images, _ = ask(page, "Compare", max_tokens=2)["messages"][0]["content"]
    sent = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in images]
    assert sent == [first, second]
    expect(page.locator("footer")).to_contain_text("2 tokens")


def test_the_sampling_in_use_is_shown_and_sent(page):
    expect(page.locator("#sampling")).to_have_text("temperature 0")  # the server's flag
    body = ask(page, "Hello", max_tokens=1)
    assert body["temperature"] == 0 and body.keys().isdisjoint({"top_p", "min_p"})


def test_a_refused_message_goes_back_to_the_box(page):
    ask(page, "Keep me", temperature=-1)
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.locator("#message")).to_have_value("Keep me")
    expect(page.locator("article")).to_have_count(0)


def test_a_double_click_on_send_sends_once(staged, stand_in):
    staged.keyboard.type("Twice")
    button(staged, "Send").dblclick()
    reply(staged, stand_in, "Once")
    expect_thread(staged, "Twice", "Once")
    assert len(stand_in.bodies) == 1


@pytest.fixture
def short(checkpoint):
    """A server whose context is quick to fill."""
    model = checkpoint(max_position_embeddings=1024)
    with serve("--model", model, "--max-tokens", 2, "--temp", 0) as running:
        yield running
        assert "Traceback" not in running.log


def test_the_oldest_turns_go_when_the_context_is_full(short, visit):
    page, limit = visit(short.url), short.models()[0]["context_length"]
    expect(page.locator("#state")).to_have_text("idle")
    page.locator("#message").focus()

    def filling(share, seed):
        text = words(limit, seed)
        request = {"model": short.models()[0]["name"], "prompt": text[:2000]}
        count = short.http.post("/tokenize", json=request).json()["count"]
        return text[: int(2000 * share * limit / count)]

    def answered(text):
        with page.expect_response(lambda got: got.ok and "completions" in got.url) as response:
            ask(page, text, max_tokens=2)
        return contents(response.value.request.post_data_json)[::2]

    first, second, third = filling(0.6, 1), filling(0.45, 2), filling(0.45, 3)
    assert answered(first) == [first]
    assert answered(second) == [second]
    expect(page.locator(".notice").last).to_contain_text("The oldest turn was left out")
    assert answered(third) == [second, third]  # the start stays, so the prefix cache hits
    assert answered("More") == [third, "More"]  # it would fit, but leave the reply no room
    expect(page.locator(".notice").last).to_contain_text("The 2 oldest turns were left out")
    ask(page, filling(1.1, 4))
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.locator(".user")).to_have_count(4)


@pytest.mark.parametrize("code", ["context_length_exceeded", "insufficient_memory"])
def test_turns_that_were_left_out_are_sent_when_there_is_more_room(staged, stand_in, code):
    model = stand_in.models[0]
    converse(staged, stand_in, ("A", "One"))
    stand_in.refuse("too long: 900 tokens > 800 maximum", code)
    converse(staged, stand_in, ("B", "Two"), ("C", "Three"))
    assert contents(stand_in.bodies[-1]) == ["B", "Two", "C"]
    if code == "insufficient_memory":
        model["stats"]["memory_limit"] *= 2
    else:
        model["context_length"] *= 2
    reload(staged)
    converse(staged, stand_in, ("D", "Four"))
    assert contents(stand_in.bodies[-1])[::2] == ["A", "B", "C", "D"]
    expect(staged.locator(".notice").last).to_be_empty()


def test_light_and_dark(page):
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shot = Image.open(io.BytesIO(page.screenshot()))
        brightness[scheme] = shot.convert("L").resize((1, 1)).getpixel((0, 0))
    assert brightness["dark"] < 50 and brightness["light"] > 220
