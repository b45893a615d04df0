import mlx.core as mx

from mlxrt.kv import portable


def exported(store, cache):
    """A copy of the cache, as `Store.restore` takes it."""
    views, meta = store.export_views(cache)
    arrays = {name: mx.array(portable.whole(runs)) for name, runs in views.items()}
    mx.eval(arrays)
    return arrays, meta
