"""The official SDKs, strict about what they are sent."""

import anthropic
import ollama
import openai

_STRICT = {"max_retries": 0, "_strict_response_validation": True}


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key or "x", **_STRICT)


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, api_key=server.api_key or "x", **_STRICT)


def ollama_client(server):
    return ollama.Client(server.url, headers=server.headers)
