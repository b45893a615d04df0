"""Bare requests and replies in each dialect, for tests that an SDK would stand in the way of."""

import json
import socket

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
OLLAMA_CHAT, OLLAMA_GENERATE = "/api/chat", "/api/generate"
CHAT_PATHS = [CHAT, RESPONSES, MESSAGES, OLLAMA_CHAT, OLLAMA_GENERATE]
PATHS = [*CHAT_PATHS, COMPLETIONS]
RETRIEVAL_PATHS = ["/v1/embeddings", "/api/embed", "/api/embeddings", "/v1/rerank"]


def body(path, prompt="hello", tokens=8, *, stream=False, model="any", **settings):
    """A greedy request with one user turn."""
    settings = {"temperature": 0} | settings
    common = {"model": model, "stream": stream}
    if path in (COMPLETIONS, OLLAMA_GENERATE):
        common["prompt"] = prompt
    else:
        common["input" if path == RESPONSES else "messages"] = [{"role": "user", "content": prompt}]
    if path.startswith("/api/"):
        return common | {"options": settings | {"num_predict": tokens}}
    return common | settings | {"max_output_tokens" if path == RESPONSES else "max_tokens": tokens}


def events_of(response):
    """A stream's events, checking their framing on the way."""
    if response.headers["content-type"] == "application/x-ndjson":
        return [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "text/event-stream", response.text
    assert response.text.endswith("\n\n")
    events = []
    for record in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in record.split("\n"))
        events.append(json.loads(fields["data"]))
        assert fields.get("event") == events[-1].get("type")
    return events


def text_of(response):
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        return _text(response.json())
    return "".join(map(_text, events_of(response)))


def _text(event):
    match event:
        case {"error": error} | {"response": {"error": error}} if error:
            raise AssertionError(error)
        case {"choices": [{"message": {"content": text}} | {"delta": {"content": text}}]}:
            return text
        case {"choices": [{"text": text}]} | {"output": [{"content": [{"text": text}]}]}:
            return text
        case {"type": "response.output_text.delta", "delta": text}:
            return text
        case {"content": [{"text": text}]} | {"delta": {"text": text}}:
            return text
        case {"response": str(text)} | {"message": {"content": str(text)}}:
            return text
    return ""


def ask(server, path, *arguments, **settings):
    return text_of(server.http.post(path, json=body(path, *arguments, **settings)))


def error_of(path, event):
    """An error's message, which must come in the dialect's own shape."""
    if path.startswith("/api/"):
        assert isinstance(event["error"], str)
        return event["error"]
    if event.get("type") == "response.failed":
        return event["response"]["error"]["message"]
    if path.startswith(MESSAGES):
        assert event["type"] == "error" and set(event["error"]) == {"type", "message"}
    else:
        assert set(event["error"]) == {"message", "type", "param", "code"}
    return event["error"]["message"]


def post_and_hold(server, path, payload):
    """Sends a request and reads nothing. Closing the socket is the client leaving."""
    content = json.dumps(payload).encode()
    headers = server.headers | {"host": "localhost", "content-length": len(content)}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items())
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(head.encode() + b"\r\n" + content)
    return connection
