"""Writes a quantised copy of a checkpoint, with mlx-lm's converter.

Weights stay lazy, and are read, quantised and let go of one at a time, so memory holds only the
largest of them and one shard of the copy.
"""

import io
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import utils as mlx_lm

from mlxrt.checkpoints import config as configs
from mlxrt.checkpoints import files, vlm
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.errors import LoadError
from mlxrt.loading import assembly
from mlxrt.loading.corrections import Module
from mlxrt.loading.from_vlm import Language
from mlxrt.loading.tensors import Arrays
from mlxrt.system.extras import how_to_install

GROUP_SIZE = 64
SHARD_BYTES = 512 << 20
_COPY_BYTES = 16 << 20
# Qwen4's n-gram table and its tower are no part of our model for it.
_BESIDE_QWEN4 = re.compile(r"^(?!.*mtp\.)(.*\.)?(visual|vision_tower|ple_embedding)\.")

Report = Callable[[int, int], None]  # how many tensors are done, of how many


def write_quantised(
    checkpoint: Checkpoint, folder: Path, bits: int, trust_remote_code: bool, report: Report
) -> None:
    arrays, scheme = _quantised_lazily(checkpoint, bits, trust_remote_code)
    places: dict[str, str] = {}
    for number, shard in enumerate(_shards(arrays, report), 1):
        file = folder / f"model-{number:05}.safetensors"
        mx.save_safetensors(str(file), shard, metadata={"format": "mlx"})
        places |= dict.fromkeys(shard, file.name)
        shard.clear()
    kept = [name for name in checkpoint.tensors if _BESIDE_QWEN4.match(name)]
    if kept and configs.is_qwen4(checkpoint.config):
        file = folder / "model-unchanged.safetensors"
        _copy_tensors(checkpoint, kept, file)
        places |= dict.fromkeys(kept, file.name)

    for file in (*checkpoint.path.glob("*"), *checkpoint.path.glob("*/*")):
        name = file.relative_to(checkpoint.path).as_posix()
        if file.is_file() and (files.is_setting(name) or name == files.TEMPLATE_ASIDE):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)
    config = checkpoint.config | {"quantization": scheme, "quantization_config": scheme}
    (folder / files.INDEX).write_text(json.dumps({"weight_map": places}, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _quantised_lazily(
    checkpoint: Checkpoint, bits: int, trust_remote_code: bool
) -> tuple[Arrays, dict[str, Any]]:
    """The copy's tensors, which nothing else refers to, and its `quantization` settings."""
    module, is_left_alone = _whole_model(checkpoint, trust_remote_code)
    own_choice = getattr(module, "quant_predicate", None) or (lambda path, layer: True)

    def choose(path: str, layer: Module) -> object:
        return not is_left_alone(path) and own_choice(path, layer)

    with redirect_stdout(io.StringIO()):  # it prints the bits for each weight
        _, config = mlx_lm.quantize_model(module, {}, GROUP_SIZE, bits, quant_predicate=choose)
    arrays = dict(tree_flatten(module.parameters()))
    for each in module.modules():
        each.clear()
    return arrays, config["quantization"]


def _whole_model(
    checkpoint: Checkpoint, trust_remote_code: bool
) -> tuple[Module, Callable[[str], bool]]:
    """With its vision tower, and a test for the paths in that, which stay as they are."""
    config = checkpoint.config
    is_ours = "model_file" in config or configs.is_qwen4(config)
    if checkpoint.has_vision and not is_ours and not vlm.is_installed():
        raise LoadError(f"a copy that can see needs the vision extra: {how_to_install('vision')}")
    module = assembly.assemble(checkpoint, trust_remote_code)
    needs_mlx_vlm = checkpoint.has_vision or isinstance(module, Language)
    if is_ours or not (needs_mlx_vlm and vlm.has_family(config)):
        return module, lambda path: False
    with assembly.staged(checkpoint, config) as folder, vlm.mlx_vlm("utils") as utils:
        return utils.load_model(folder, lazy=True), lambda path: "language_model" not in path


def _shards(arrays: Arrays, report: Report) -> Iterator[Arrays]:
    """Evaluates the arrays, and takes them out of `arrays`."""
    total = len(arrays)
    shard: Arrays = {}
    for done, name in enumerate(list(arrays), 1):
        shard[name] = arrays.pop(name)
        mx.eval(shard[name])
        mx.clear_cache()
        report(done, total)
        if not arrays or sum(array.nbytes for array in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}


def _copy_tensors(checkpoint: Checkpoint, names: list[str], target: Path) -> None:
    """From file to file, since one of them may be larger than memory."""
    tensors = {name: checkpoint.tensors[name] for name in names}
    header: dict[str, object] = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name, tensor in tensors.items():
        span = [end, end + tensor.nbytes]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    with target.open("wb") as copy:
        copy.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            with tensor.file.open("rb") as source:
                source.seek(tensor.offset)
                for start in range(0, tensor.nbytes, _COPY_BYTES):
                    copy.write(source.read(min(_COPY_BYTES, tensor.nbytes - start)))
