"""What all of a server's requests share."""

from dataclasses import fields
from typing import Protocol, cast

from starlette.requests import Request

from mlxrt.api.defaults import with_defaults
from mlxrt.api.options import Options
from mlxrt.api.sampling import Sampling
from mlxrt.server import limits
from mlxrt.server.crashes import Crashes
from mlxrt.server.metrics import Metrics
from mlxrt.server.pool import ModelPool
from mlxrt.server.refusal import Json, Refusal, refusal_for
from mlxrt.server.served import ServedModel
from mlxrt.server.stored import ResponseStore

_SAMPLING = {field.name for field in fields(Sampling)}


class UnderWay(Protocol):
    def fail(self, refusal: Refusal) -> None: ...


class Service:
    """`defaults` are the options for requests that leave them unset."""

    def __init__(self, pool: ModelPool, defaults: Json) -> None:
        self.pool = pool
        self.defaults = defaults
        self.exchanges: set[UnderWay] = set()
        self.metrics = Metrics(lambda: pool.status, self.waiting)
        self.crashes = Crashes()
        self.responses = ResponseStore()
        self.choices = 0  # in flight

    def defaults_for(self, name: str) -> Json:
        """For a request that names this model."""
        served = self.pool.find(name)
        return self.defaults_of(served, self.pool.variant_for(name))

    def defaults_of(self, served: ServedModel, variant: str | None) -> Json:
        return with_defaults(self.defaults, served.defaults_of(variant))

    def sampling_of(self, served: ServedModel, variant: str | None, given: Json) -> Sampling:
        """The sampling that a request with the `given` options gets."""
        given = {name: given[name] for name in given.keys() & _SAMPLING}
        defaults = self.defaults_of(served, variant)
        defaults.pop("system", None)
        return Options.of(given, defaults).sampling.completed(served.listing.sampling)

    def admit(self, choices: int) -> None:
        """Counts them as in flight, unless the queue is full."""
        room = limits.WAITING - choices
        if self.choices > room and self.waiting() > room:
            message = f"the queue is full ({limits.WAITING:,} waiting requests); try again shortly"
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self.choices += choices

    def waiting(self) -> int:
        """Choices that wait for anything: their model, a worker thread or the scheduler."""
        return max(0, self.choices - sum(each.running for each in self.pool.status.models.values()))

    def refusal_for(self, error: BaseException) -> Refusal:
        """Models are loaded by their paths, which are no business of clients."""
        refusal = refusal_for(error)
        for served in self.pool.models:
            path = str(served.listing.path)
            if path not in served.name:
                refusal.args = (str(refusal).replace(path, served.name),)
        return refusal

    def why_no_model_loads(self) -> str | None:
        """If the last load of every model has failed. It names none, as `/health` needs no key."""
        has_all_failed = all(served.has_failed for served in self.pool.models)
        return "no model could be loaded; the log says why" if has_all_failed else None

    def abort(self, refusal: Refusal) -> None:
        for exchange in list(self.exchanges):
            exchange.fail(refusal)


def service_of(request: Request) -> Service:
    return cast(Service, request.app.state.service)
