"""Text to tokens and back, in vLLM's words (`prompt`) and llama-server's (`content`)."""

from typing import ClassVar

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import Response

from mlxrt.api.backend import Backend
from mlxrt.server.dialects.common import agreed
from mlxrt.server.job import check_countable
from mlxrt.server.parsing import Body, Count, Many, Unsupported, post
from mlxrt.server.refusal import Refusal, json_response
from mlxrt.server.service import service_of

router = APIRouter()


class TokenizeRequest(Body):
    model: str = ""
    prompt: str | None = None
    content: str | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None

    unsupported: ClassVar[Unsupported] = {
        "messages": (),
        "parse_special": (True,),
        "with_pieces": (False,),
    }

    def text(self) -> str:
        text = agreed(prompt=self.prompt, content=self.content)
        if text is None:
            raise Refusal("is required, unless there is a `content`", field="prompt")
        return text

    def adds_bos(self) -> bool:
        """The two servers have opposite defaults."""
        asked = agreed(add_special_tokens=self.add_special_tokens, add_special=self.add_special)
        return self.content is None if asked is None else asked


class DetokenizeRequest(Body):
    model: str = ""
    tokens: Many[Count]


@post(router, "/tokenize", TokenizeRequest)
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    text = body.text()

    def encode(backend: Backend) -> Response:
        check_countable(text, backend)
        tokens = backend.encode(text)
        if not body.adds_bos():
            bos = backend.encode("")
            if not text.startswith(backend.detokenize(bos)):
                tokens = tokens[len(bos) :]
        return json_response({"tokens": tokens, "count": len(tokens)})

    pool = service_of(request).pool
    return await pool.use(pool.find(body.model), encode)


@post(router, "/detokenize", DetokenizeRequest)
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    pool = service_of(request).pool
    text = await pool.use(pool.find(body.model), lambda backend: backend.detokenize(body.tokens))
    return json_response({"prompt": text, "content": text})
