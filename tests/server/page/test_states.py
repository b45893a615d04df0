"""The page tells the true state of the server, the model and the reply."""

from playwright.sync_api import expect

from tests.server.page.user import button, converse, send


def test_a_server_that_freezes_dies_and_returns(staged, stand_in):
    state, footer, alert = (staged.locator(each) for each in ("#state", "footer", "#problem"))
    send(staged, "Go")
    stand_in.say(content="Half")
    expect(staged.locator(".answer")).to_have_text("Half")
    stand_in.thawed.clear()
    expect(state).to_have_text("not responding")
    expect(footer).to_have_text("The server is not responding")
    stand_in.thawed.set()
    stand_in.models[0]["stats"] |= {"running": 1, "seconds_since_progress": 500}
    expect(state).to_have_text("stalled")
    stand_in.die()
    expect(footer).to_have_text("Cut off before the end")
    expect(state).to_have_text("offline")
    expect(alert).to_have_text("The server cannot be reached.")
    stand_in.models[0]["stats"] |= {"running": 0, "seconds_since_progress": 0}
    stand_in.dead = False
    expect(state).to_have_text("idle")
    expect(alert).to_be_empty()
    staged.reload()
    expect(staged.locator(".answer")).to_have_text("Half")
    expect(footer).to_have_text("Cut off before the end")


def test_a_request_that_the_engine_does_not_run_yet_is_not_idle(staged, stand_in):
    state, stats = staged.locator("#state"), stand_in.models[0]["stats"]
    send(staged, "Go")  # as while its image is read, the engine counts nothing
    expect(state).to_have_text("running")
    stand_in.refuse("No.")
    expect(state).to_have_text("idle")
    stats["waiting"] = 1
    expect(state).to_have_text("running")


def test_one_token_is_singular(staged, stand_in):
    send(staged, "Go")
    progress = {"total": 1, "cache": 0, "processed": 0, "time_ms": 0}
    stand_in.events.put({"choices": [], "prompt_progress": progress})
    expect(staged.locator("footer")).to_have_text("Reading the prompt: 0 of 1 token")
    stand_in.events.put({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}})
    stand_in.finish()
    expect(staged.locator("footer")).to_have_text("1 token · 0 of 1 prompt token cached")


def test_a_phone_shows_names_loading_and_prefill(staged, stand_in):
    short, footer = "Qwen3-Coder-30B-A3B-Instruct-4bit", staged.locator("footer")
    staged.set_viewport_size({"width": 375, "height": 667})
    expect(staged.locator("#model option")).to_have_text([short, "one/twin", "other/twin"])
    room = staged.get_by_label("Model").bounding_box()["width"]
    assert room > 260

    loaded = stand_in.models[0]
    stand_in.models[0] = loaded | {"loaded": False, "loading": True, "stats": None}
    assert send(staged, "Read this")["return_progress"] is True
    expect(footer).to_have_text("Loading the model")
    expect(staged.locator("#state")).to_have_text("loading")
    stand_in.models[0] = loaded
    progress = {"total": 20_000, "cache": 4_000, "processed": 8_000, "time_ms": 5_000}
    stand_in.events.put({"choices": [], "prompt_progress": progress})
    expect(footer).to_have_text("Reading the prompt: 8,000 of 20,000 tokens, about 15 s left")
    assert staged.get_by_role("progressbar").evaluate("bar => bar.position") == 0.4

    wide = "+".join("x" * 80)
    stand_in.say(content=f"{wide} \\({wide}\\)\n\n$${wide}$$\n\n```\n{wide}\n```")
    stand_in.finish()
    expect(staged.locator("math")).to_have_count(2)
    expect(staged.get_by_role("progressbar")).to_be_hidden()
    expect(staged.locator(".author")).to_have_text(short)
    overflows = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    assert not staged.locator("html, #scroller, .answer").evaluate_all(overflows)
    expect(staged.locator("#chats")).to_be_hidden()
    button(staged, "Chats").click()
    staged.get_by_role("link", name="Read this").click()
    expect(staged.locator("#chats")).to_be_hidden()


def test_a_persona_is_offered_with_its_own_sampling(visit, stand_in):
    poet = {"name": "poet", "chat_sampling": {"top_k": 7}, "default": True}
    stand_in.models[0]["personas"] = [poet]
    page = visit(stand_in.url)
    expect(page.locator("#sampling")).to_have_text("top_k 7")
    converse(page, stand_in, ("Hi", "Hail"))
    assert stand_in.bodies[0]["model"] == "poet"
