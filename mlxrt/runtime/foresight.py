"""The context that a model would get, from its graph alone: none of its weights is read."""

from pathlib import Path

from mlxrt.api.load_options import LoadOptions
from mlxrt.api.loader import FittedContext
from mlxrt.checkpoints.fit import fit
from mlxrt.engine.thread import engine_thread
from mlxrt.forward.packed import pack_unprobed
from mlxrt.loading.assembly import assemble
from mlxrt.loading.weights import in_dtype
from mlxrt.memory.ledger import Ledger
from mlxrt.runtime.context import Context
from mlxrt.runtime.drafter import drafter_on_disk
from mlxrt.runtime.pipeline import Pipeline


def foresee_context(name: str | Path, options: LoadOptions) -> FittedContext:
    pipeline = Pipeline(options)
    ceiling = pipeline.budget.ceiling
    checkpoint = pipeline.find(name)
    dtype, weights, *_ = fit(checkpoint, options.dtype, ceiling, options.expert_pool)
    if options.draft_model is None:
        drafter = drafter_on_disk(pipeline, checkpoint)
    else:
        drafter = pipeline.find(options.draft_model, drafter=True)
    if drafter is not None:
        weights += fit(drafter, options.dtype, ceiling, 0).nbytes

    def measure() -> FittedContext:
        module = assemble(checkpoint, options.trust_remote_code)
        module.eval()
        module.update(in_dtype(module, module.parameters(), dtype, checkpoint.stored_dtype))
        ledger = Ledger(pack_unprobed(module, options.kv_bits, options.compile), weights)
        own_length = options.max_context or checkpoint.context_length
        return Context(own_length, ledger, lambda: ceiling).fitted

    return engine_thread().call_as_task(measure)
