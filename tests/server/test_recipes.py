"""The recipes of docs/clients.md run against a real server."""

from tests.manual import ROOT, run_examples


def test_each_recipe_gets_a_reply(server):
    before = server.stats()["completion_tokens"]
    replacing = {
        'Client("http://127.0.0.1:8080")': f"Client({server.url!r}, headers={server.headers})",
        "http://127.0.0.1:8080": server.url,
        "unused": server.api_key,
    }
    scope = run_examples(ROOT / "docs/clients.md", replacing=replacing)
    assert scope["chunk"].choices[0].finish_reason
    assert scope["reply"].output_text
    assert scope["stream"].get_final_message().stop_reason
    assert scope["line"].done
    assert server.stats()["completion_tokens"] > before
