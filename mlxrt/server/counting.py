"""How many tokens a request's prompt has, for the routes that only count."""

from collections.abc import Callable

from starlette.requests import Request

from mlxrt.api.backend import Backend
from mlxrt.server.history import with_readable_images
from mlxrt.server.job import Generation, check_countable
from mlxrt.server.service import service_of


async def count_prompt(request: Request, model: str, make_job: Callable[[], Generation]) -> int:
    service = service_of(request)

    def count(backend: Backend) -> int:
        job = make_job()
        check_countable([job.prompts, job.options.get("tools")], backend)
        defaults = service.defaults_for(model)
        options = job.options_for(backend, defaults)
        return with_readable_images(
            job.with_system(job.prompts[0], backend, defaults),
            backend,
            lambda prompt: len(backend.tokenize(prompt, options)),
        )

    return await service.pool.use(service.pool.find(model), count)
