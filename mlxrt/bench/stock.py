"""`python -m mlxrt.bench.stock DTYPE COMMAND ...`: an mlx-lm command with our BLAS and dtype.

Importing the package has bound the BLAS. mlx-lm's commands have no flag for the dtype.
"""

import sys
from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx_lm import utils


def cast_on_load(dtype: mx.Dtype) -> None:
    load_model = utils.load_model

    def load_cast(*arguments: Any, **keywords: Any) -> Any:
        model, config = load_model(*arguments, **keywords)
        model.set_dtype(dtype)
        mx.eval(model.parameters())
        return model, config

    utils.load_model = load_cast


if __name__ == "__main__":
    dtype = sys.argv.pop(1)
    command = sys.argv.pop(1)
    if dtype != "stored":
        cast_on_load(getattr(mx, dtype))
    import_module(f"mlx_lm.{command}").main()
