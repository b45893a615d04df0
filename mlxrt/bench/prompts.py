"""The jobs of each workload, made afresh for every round so that no cache knows them."""

import random
from itertools import count
from typing import Any

from mlxrt.bench.jobs import BenchRequest

Message = dict[str, str]

_TOPICS = (
    *("lighthouses", "tea", "the bicycle", "glass", "maps", "beekeeping", "bridges", "paper"),
    *("clocks", "the violin", "canals", "salt", "libraries"),
)
_PASSAGES = 96
_NAMES = ("Ada Moss", "Ravi Nair", "Mei Tanaka", "Omar Haddad", "Lena Vogel", "Tom Price")
_CITIES = ("Leeds", "Mumbai", "Osaka", "Cairo", "Bremen", "Denver")
_TRADES = ("baker", "nurse", "pilot", "teacher", "farmer", "dentist")
_FUNCTION = """\
def summarise_orders(orders, minimum):
    total = 0
    count = 0
    customers = set()
    for order in orders:
        if order.amount >= minimum:
            total += order.amount
            count += 1
            customers.add(order.customer)
    average = total / count if count else 0
    return total, average, sorted(customers)
```"""
_FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string"}
_PERSON = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
}
# Too long to finish within any job's count, so that every side produces the same number of tokens.
PEOPLE = {"type": "array", "items": _PERSON, "minItems": len(_NAMES)}


class Prompts:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer = tokenizer
        self.context = context
        self._random = random.Random(0)
        self._serial = count()
        self._words = self._encode(" ".join([*_TOPICS, *_NAMES, *_CITIES, *_TRADES]))

    def ids(self, length: int) -> list[int]:
        """Jumbled words, after a first token that no recent prompt began with."""
        first = next(self._serial) % self._tokenizer.vocab_size
        return [first, *self._random.choices(self._words, k=length - 1)]

    def code(self, length: int) -> str:
        """About `length` tokens of jumbled source code."""
        words = self._random.choices(_FUNCTION.removesuffix("```").split(), k=length)
        return str(self._tokenizer.decode(self._encode(" ".join(words))[:length])).strip()

    def system(self, text: str = "") -> Message:
        # Unseeded, since a user's server may remember an earlier benchmark.
        number = f"{random.randint(1000, 9999)} is this chat's number."
        return {"role": "system", "content": f"{number} {text}".strip()}

    def endless(self) -> dict[str, Any]:
        """Not all servers can ignore the end token, so a bias also keeps it undrawn."""
        bias = dict.fromkeys(self._tokenizer.eos_token_ids, -100)
        return {"ignore_eos": True, "logit_bias": bias}

    def even(self, rows: int, count: int, length: int = 8) -> list[BenchRequest]:
        return [BenchRequest(self.ids(length), count) for _ in range(rows)]

    def sampled(self) -> list[BenchRequest]:
        return [BenchRequest(self.ids(8), 40, _sampling(row)) for row in range(8)]

    def survivor(self) -> list[BenchRequest]:
        return self.even(1, 64) + self.even(31, 8)

    def ragged(self) -> list[BenchRequest]:
        return [
            BenchRequest(self.ids(length), 16) for length in (16, 32, 48, 64, 128, 256, 384, 768)
        ]

    def shared_prefix(self) -> list[BenchRequest]:
        system = self.ids(400)
        return [BenchRequest(system + self.ids(16), 16, system=len(system)) for _ in range(8)]

    def options(self) -> list[BenchRequest]:
        """Each job's one token stands for the score of what follows the question."""
        question = self.ids(500)
        return [BenchRequest(question + self.ids(3), 1, system=len(question)) for _ in range(4)]

    def fan_out(self, shared: int = 4000, count: int = 128) -> list[BenchRequest]:
        """One request that has the prefix computed, and then its eight branches."""
        system = self.ids(min(shared, self.context - 2 * count))
        first = BenchRequest(system + self.ids(16), 1, system=len(system))
        prompts = [system + self.ids(16) for _ in range(8)]
        return [first, *(BenchRequest(prompt, count, after=(0, 1)) for prompt in prompts)]

    def busy(self) -> list[BenchRequest]:
        """A stream, which four long prompts interrupt, with a short one right behind them."""
        arrivals = [
            BenchRequest(self.ids(length), 4, after=(0, 4)) for length in (450, 450, 450, 450, 24)
        ]
        return self.even(1, 64) + arrivals

    def mixed(self) -> list[BenchRequest]:
        """Rows of unlike lengths, some of which join while others decode."""
        first = [BenchRequest(self.ids(length), count) for length, count in ((5, 16), (40, 6))]
        return first + [BenchRequest(self.ids(length), 8, after=(0, 2)) for length in (23, 150)]

    def long_chat(self) -> list[BenchRequest]:
        """Longer than the usual sliding windows. The second turn finds the first in the cache."""
        turn = BenchRequest(self.ids(16), 8, after=(0, 8), continues=True)
        return [*self.even(1, 8, min(1100, self.context // 2)), turn]

    def prose(self, rows: int, count: int) -> list[BenchRequest]:
        return [BenchRequest(self._chat(self._essay()), count) for _ in range(rows)]

    def after_reading(self, length: int, count: int) -> list[BenchRequest]:
        return [BenchRequest(self._chat(f"{self.code(length)}\n\n{self._essay()}"), count)]

    def edit(self) -> list[BenchRequest]:
        """The reply is begun as far as its first change, and gets the tokens to close its fence."""
        task = "Rename `minimum` to `limit` in this function. Change nothing else."
        request = f"{next(self._serial)}. {task}\n\n```python\n{_FUNCTION}"
        start, change, rest = _FUNCTION.replace("minimum", "limit").partition("limit):")
        prompt = self._chat(request) + self._encode(f"```python\n{start}{change}")
        return [BenchRequest(prompt, len(self._encode(rest)))]

    def extraction(self) -> list[BenchRequest]:
        columns = (self._random.sample(each, len(each)) for each in (_NAMES, _TRADES, _CITIES))
        text = " ".join(
            f"{name}, {self._random.randint(20, 70)}, works as a {trade} in {city}."
            for name, trade, city in zip(*columns, strict=True)
        )
        request = f"{text}\n\nList these people as JSON, with name, age, city and occupation."
        return [BenchRequest(self._chat(request), 64, {"schema": PEOPLE})]

    def records(self) -> list[BenchRequest]:
        requests = (f"List six people who like {self._topic()}, as JSON." for _ in range(8))
        return [BenchRequest(self._chat(request), 40, {"schema": PEOPLE}) for request in requests]

    def chats(self, rows: int = 8, count: int = 32, *, seeded: bool = False) -> list[BenchRequest]:
        """Messages for servers."""
        bias = {"logit_bias": self.endless()["logit_bias"]}
        return [
            BenchRequest(
                self._messages(self._essay()), count, (bias | _sampling(row)) if seeded else {}
            )
            for row in range(rows)
        ]

    def long_message(self, length: int = 500) -> list[BenchRequest]:
        """For servers: a prompt of about `length` tokens, with its template."""
        text = self.code(length - len(self._chat("")))
        return [BenchRequest(self._messages(text), 1, self.endless())]

    def passages(self) -> list[BenchRequest]:
        """Texts to embed, of 4 to 120 words."""
        lengths = [self._random.randint(4, 120) for _ in range(_PASSAGES)]
        return [BenchRequest([" ".join(self._random.choices(_TOPICS, k=k))], 1) for k in lengths]

    def _topic(self) -> str:
        return _TOPICS[next(self._serial) % len(_TOPICS)]

    def _essay(self) -> str:
        return f"Write a long essay on the history of {self._topic()}."

    def _messages(self, text: str) -> list[Message]:
        return [self.system(), {"role": "user", "content": text}]

    def _chat(self, text: str) -> list[int]:
        if not self._tokenizer.has_chat_template:
            return self._encode(f"{text}\n\n")
        messages = [{"role": "user", "content": text}]
        options = {"add_generation_prompt": True, "enable_thinking": False}
        return list(self._tokenizer.apply_chat_template(messages, **options))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _sampling(row: int) -> dict[str, Any]:
    return {"temperature": 0.6 + 0.05 * row, "top_p": 0.8 + 0.02 * row, "seed": row + 1}
