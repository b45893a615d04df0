"""A user's program, which mypy checks with the package. It also fails on an unneeded `ignore`."""

import mlxrt


def spelt_right(model: mlxrt.Model) -> str:
    mlxrt.load(model="owner/name", kv_bits=8, memory_limit=mlxrt.MemoryBudget(1 << 30)).close()
    model.stream("Hi", stop="\n", logprobs=True, min_exactness=mlxrt.Exactness.APPROXIMATE)
    model.chat(system="Be brief.", sampler=mlxrt.Mirostat()).send("Hi", choices=["yes", "no"])
    return model.generate([{"role": "user", "content": "Hi"}], temperature=0, max_tokens=None).text


async def awaited(model: mlxrt.Model) -> list[str]:
    model.generate_many(["Hi"], return_errors=True)[0].text  # type: ignore[union-attr]  # noqa: B018
    reply = await model.agenerate("Hi", system="Be brief.", schema=list[int], tools=[spelt_right])
    return [reply.text, (await model.stream("Hi")).text, model.generate_many(["Hi"])[0].text]


def misspelt(model: mlxrt.Model, chat: mlxrt.Chat) -> None:
    model.generate("Hi", temprature=0.7)  # type: ignore[call-arg]
    model.generate("Hi", temperature="hot")  # type: ignore[arg-type]
    model.stream("Hi", max_token=8)  # type: ignore[call-arg]
    model.generate_many(["Hi"], sed=1)  # type: ignore[call-overload]
    model.chat(topp=0.9)  # type: ignore[call-arg]
    chat.send("Hi", shema={})  # type: ignore[call-arg]
    chat.stream("Hi", stops=["."])  # type: ignore[call-arg]
    mlxrt.load("owner/name", kv_bit=8)  # type: ignore[call-arg]
