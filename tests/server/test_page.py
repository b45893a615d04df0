"""The page, in headless Chromium, against a real server."""

import base64
import io
import re
import shutil

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import KEY
from tests.vision import seeing

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
QUIET = ("quic", "gpu", "background-networking", "component-update", "sync")
HOSTILE = """\
<script>window.broken = 1</script><img src=x onerror="window.broken = 1">
**bold** [run](javascript:alert(1)) ![picture](http://127.0.0.1:9/a.png)"""
DOCUMENT = """\
# Title
2 * 3 * 4, snake_case_name, *slanted **and** bold*, ***both***, ~~gone~~ and `a*b*`.

3. three
   - inner

   ```py
   x = "<b>"

   y = 1
   ```
4. four

> quoted

| a | b |
|---|---|
| 1 | 2 |

---
The end."""


@pytest.fixture(scope="module")
def browser():
    """One context for all the tests, since each costs a second."""
    if not (path := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"no browser on PATH: looked for {', '.join(BROWSERS)}")
    with sync_playwright() as playwright:
        # Playwright turns the sandbox off, which root needs.
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in QUIET)]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        expect.set_options(timeout=60_000)
        yield browser.new_context()
        browser.close()


@pytest.fixture
def address(several):
    return several.url + "/"


def give_key(page, key):
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    page.keyboard.type(key + "\n")


@pytest.fixture
def blank(browser, address):
    """A page that fails its test on a script error, a policy violation or an outside request."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda event: faults.append(event))
    page.on("console", lambda log: "Policy" in log.text and faults.append(log.text))
    page.on("request", lambda sent: sent.url.startswith(address) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(blank, address):
    blank.goto(address)
    give_key(blank, KEY)
    expect(blank.locator("#state")).to_have_text(re.compile("idle|running|not loaded"))
    blank.get_by_label("Model").select_option(index=0)
    blank.locator("#message").focus()
    return blank


def send(page, text, **extras):
    """Type a message, and steer the random model by adding to the page's own request."""

    def amend(route):
        route.continue_(post_data=route.request.post_data_json | {"temperature": 0} | extras)

    page.route("**/chat/completions", amend, times=1)
    expect(page.locator("#message")).to_be_focused()
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.type(text + "\n")
    return sent.value.post_data_json


def ask(page, text, **extras):
    body = send(page, text, **extras)
    expect(page.locator("#send")).to_be_visible()
    return body


def exactly(text):
    return "".join(f"\\x{ord(character):02x}" for character in text)


def test_the_files_need_no_key_and_carry_the_policy(address):
    for method, path in (("GET", ""), ("HEAD", ""), ("GET", "static/chat.js")):
        response = httpx.request(method, address + path, trust_env=False)
        assert response.status_code == 200
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
    for path in ("static/gone.js", "static/..%2Fpage.py"):
        assert httpx.get(address + path, trust_env=False).status_code == 404


def test_it_asks_until_the_key_is_right_and_remembers_it(blank, address):
    blank.goto(address)
    give_key(blank, "wrong")
    expect(blank.get_by_text("That key was refused")).to_be_visible()
    give_key(blank, KEY)
    blank.reload()
    expect(blank.locator("#model option")).to_have_count(3)


def test_markup_from_the_model_or_the_user_stays_text(page):
    ask(page, "<b>mine</b>", regex=exactly(HOSTILE), max_tokens=500)
    expect(page.locator(".user")).to_have_text("<b>mine</b>")
    expect(page.locator(".answer")).to_contain_text(HOSTILE.split("\n")[0])
    tags = page.locator(".answer *").evaluate_all(
        "nodes => nodes.map(node => node.href ?? node.tagName)"
    )
    assert tags == ["P", "STRONG", "http://127.0.0.1:9/a.png"]
    assert page.evaluate("window.broken") is None


def test_markdown_is_the_same_for_any_split(page):
    script = """async (pieces) => {
        const { MarkdownView } = await import("/static/markdown.js");
        const root = document.createElement("div"), view = new MarkdownView(root);
        for (const piece of pieces) view.append(piece);
        return root.innerHTML;
    }"""
    splits = (
        [DOCUMENT[at : at + size] for at in range(0, len(DOCUMENT), size)] for size in (1, 7, 999)
    )
    [html] = {page.evaluate(script, pieces) for pieces in splits}
    assert html == (
        "<h3>Title</h3><p>2 * 3 * 4, snake_case_name, <em>slanted <strong>and</strong> bold</em>, "
        "<strong><em>both</em></strong>, <del>gone</del> and <code>a*b*</code>.</p>"
        '<ol start="3"><li><p>three</p><ul><li><p>inner</p></li></ul><div class="code">'
        '<div class="language">py</div><pre tabindex="0">'
        '<code>x = "&lt;b&gt;"\n\ny = 1</code></pre>'
        "</div></li><li><p>four</p></li></ol><blockquote><p>quoted</p></blockquote>"
        "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>"
        "<hr><p>The end.</p>"
    )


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


def test_a_refused_message_goes_back_to_the_box(page):
    ask(page, "Keep me", temperature=-1)
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(page.locator("#message")).to_have_value("Keep me")
    expect(page.locator("article")).to_have_count(0)


def test_light_and_dark(page):
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        shot = Image.open(io.BytesIO(page.screenshot()))
        brightness[scheme] = shot.convert("L").resize((1, 1)).getpixel((0, 0))
    assert brightness["dark"] < 50 and brightness["light"] > 220
