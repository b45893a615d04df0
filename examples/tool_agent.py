"""An agent: the model calls Python functions until it can answer."""

from typing import Literal

import mlxrt


def weather(city: Literal["Paris", "Oslo"]) -> str:
    """Today's weather in a city."""
    return {"Paris": "sunny, 24 degrees", "Oslo": "snow, -3 degrees"}[city]


if __name__ == "__main__":
    with mlxrt.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        chat = model.chat(tools=[weather], temperature=0, max_tokens=40)
        # So small a model must be made to call. A larger one decides by itself.
        first = {"tool_choice": "required", "parallel_tool_calls": False}
        chat.run("What is the weather in Oslo?", max_steps=1, **first)
        for message in chat.messages:
            print(f"{message['role']}: {message['content']}")
