"""LoRA adapters, as mlx-lm and PEFT save them, checked against the model that is to run them."""

import hashlib
import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from mlxrt.checkpoints import files, names
from mlxrt.checkpoints.keys import KnownKeys
from mlxrt.errors import InvalidArgument, LoadError
from mlxrt.experts.streaming import StreamedExperts
from mlxrt.loading.corrections import Module
from mlxrt.system import device

log = logging.getLogger("mlxrt")

PROJECTIONS = (Linear, QuantizedLinear)

PEFT_KEYS = KnownKeys(
    honoured=(
        *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
        "base_model_name_or_path",
    ),
    inert=(
        # The tensors show what these chose, and one that is no factor is refused.
        *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
        *("layers_pattern", "bias", "modules_to_save", "fan_in_fan_out", "ensure_weight_tying"),
        # They act in training, or with a start or a variant that is refused.
        *("lora_dropout", "velora_config", "eva_config", "loftq_config", "corda_config"),
        *("astra_config", "lora_ga_config", "qalora_group_size"),
        *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode"),
        *("megatron_config", "megatron_core", "runtime_config"),
    ),
    # Each makes PEFT compute something other than y + scale * B A x.
    refused=dict.fromkeys(
        (
            *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"),
            *("layer_replication", "target_parameters", "trainable_token_indices"),
            *("arrow_config", "kasa_config", "monteclora_config"),
        ),
        (False, [], {}),
    ),
)
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
# transformers and mlx-lm nest the same layers under different ones of these.
_WRAPPERS = {"base_model", "model", "language_model", "text_model", "transformer", "backbone"}
_TOWER = re.compile(r"(^|\.)(vision|visual|multi_modal_projector|connector|embed_vision)")
# PEFT saves the weight of a head that it has adapted, which training leaves as it was.
_HEAD_COPY = "lm_head.base_layer."
_FACTOR = re.compile(r"(.+)\.lora_(?:([ab])|([AB])\.weight)")


class Factors(NamedTuple):
    """A projection gains `x @ a @ b`. For experts, both have a first axis of experts."""

    a: mx.array
    b: mx.array  # with the scale multiplied in


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    fingerprint: str  # of its files
    factors: Mapping[str, Factors]  # by the path of the module

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for pair in self.factors.values() for array in pair)


def choose(adapters: Mapping[str, Adapter], name: object) -> Adapter | None:
    if name is None:
        return None
    if not isinstance(name, str) or name not in adapters:
        loaded = f"choose one of: {', '.join(adapters)}" if adapters else "load it with adapters="
        raise InvalidArgument(f"the model has no adapter named {name!r:.100}; {loaded}")
    return adapters[name]


def weights_file(folder: Path) -> Path:
    file = files.adapter_weights(folder)
    if file is not None:
        return file
    if (folder / "adapter_model.bin").is_file():
        raise LoadError(f"the adapter in {folder} is a pickle: save it again as safetensors")
    raise LoadError(
        f"{folder} is not an adapter: give the folder in which mlx_lm.lora or PEFT wrote "
        f"{files.ADAPTER_CONFIG}, with {files.MLX_ADAPTER} or {files.PEFT_ADAPTER}, or "
        "the id of one that `mlxrt pull` has fetched"
    )


def check_weights(file: Path) -> None:
    if not files.read_tensors(file):
        raise LoadError(f"the adapter in {file.parent} holds no weights: train it again")


def tell_of_other_base(folder: Path, model_name: str) -> None:
    """On another model of the same shape, an adapter writes junk. But a folder has any name."""
    config = files.read_json(folder / files.ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path") or config.get("model")
    if isinstance(base, str) and names.model_in(base) != names.model_in(model_name):
        log.warning("the adapter in %s was trained on %s, not on %s", folder, base, model_name)


def chat_template(folder: Path) -> str | None:
    """The template that an adapter was trained with, if it was saved beside it."""
    file = folder / "chat_template.jinja"
    if file.is_file():
        return file.read_text(encoding="utf-8")
    template = files.read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):  # several, each with a name
        template = {each["name"]: each["template"] for each in template}.get("default")
    return template if isinstance(template, str) else None


def read(name: str, folder: Path, model: Module, model_name: str, dtype: str) -> Adapter:
    """On the thread that owns MLX."""
    file = weights_file(folder)
    config = files.read_json(folder / files.ADAPTER_CONFIG)
    is_peft = file.name == files.PEFT_ADAPTER
    what = f"the adapter in {folder}"
    variant = _peft_variant(config) if is_peft else _mlx_variant(config)
    if variant:
        cure = "merge it into its base with PEFT" if is_peft else "load it alone, with adapter="
        raise LoadError(f"{what} has {variant}, which is not plain LoRA: {cure}")
    if is_peft:
        PEFT_KEYS.check(config, what, "merge it into its base with PEFT")
    check_weights(file)
    tell_of_other_base(folder, model_name)
    modules = {_unwrapped(path): (path, module) for path, module in model.named_modules()}
    factors = {}
    stored: Any = mx.load(str(file))
    head = modules.get("lm_head", ("", None))[1]
    for key in [key for key in stored if _HEAD_COPY in key]:
        if not _is_copy(stored.pop(key), head, key.rpartition(".")[2]):
            raise LoadError(
                f"{what} holds a head that is not {model_name}'s ({key}): merge it into its "
                "base with PEFT"
            )
    for target, a, b in _pairs(stored, what):
        path, module = modules.get(_unwrapped(target), (target, None))
        if module is None and not b.any():
            continue  # never trained, like a vision tower's in a fine-tune on text
        owner = modules.get(_unwrapped(target).rpartition(".")[0], ("", None))[1]
        if isinstance(owner, StreamedExperts):
            raise LoadError(
                f"{what} changes experts, such as {target}, and {model_name}'s are read from disk: "
                "merge it into its base, or raise the memory limit"
            )
        if module is None and _TOWER.search(target):
            raise LoadError(
                f"{what} has trained factors for the vision tower, such as {target}: merge it "
                "into its base with PEFT"
            )
        if is_peft or a.ndim == 3:
            a = a.swapaxes(-1, -2)
            b = b.swapaxes(-1, -2)
        misfit = _misfit(module, a, b)
        if misfit:
            raise LoadError(f"{what} does not fit {model_name}: {target} {misfit}")
        try:
            scale = _peft_scale(config, target, a) if is_peft else _mlx_scale(config)
        except (LookupError, TypeError, ValueError, AttributeError, re.error) as error:
            raise LoadError(
                f"{folder / files.ADAPTER_CONFIG} gives no scale: {files.one_line(error)}"
            ) from None
        scaled = (a, b.astype(mx.float32) * scale)
        # On a CPU, MLX has the experts' product in float32 only.
        held = mx.float32 if a.ndim == 3 and device.is_cpu() else getattr(mx, dtype)
        factors[path] = Factors(*(mx.contiguous(x.astype(held)) for x in scaled))
        if not all(mx.isfinite(x).all() for x in factors[path]):  # it would reach other rows
            raise LoadError(f"{what} has values in {target} that are not finite in {dtype}")
    identity = files.identity(folder / files.ADAPTER_CONFIG) + files.identity(file)
    return Adapter(name, hashlib.sha256(identity.encode()).hexdigest()[:32], factors)


def _mlx_variant(config: Mapping[str, Any]) -> str | None:
    kind = config.get("fine_tune_type", "lora")
    return None if kind == "lora" else f"fine_tune_type = {kind!r}"


def _peft_variant(config: Mapping[str, Any]) -> str | None:
    kind = config.get("peft_type")
    if kind != "LORA":
        return f"peft_type = {kind!r}"
    if str(start := config.get("init_lora_weights")).lower().startswith(_REWRITES_BASE):
        return f"init_lora_weights = {start!r}"
    return next(iter(PEFT_KEYS.refused_in(config)), None)


def _mlx_scale(config: Mapping[str, Any]) -> float:
    return float(config["lora_parameters"]["scale"])


def _peft_scale(config: Mapping[str, Any], target: str, a: mx.array) -> float:
    """The tensors' own rank stands for `r` and `rank_pattern`."""
    name = target.removeprefix("base_model.model.")
    rank = a.shape[-1]
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha = float(next(own, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _is_copy(saved: mx.array, head: Module, part: str) -> bool:
    """Whether `saved` is that part of the head, as far as its dtype and quantisation can tell."""
    if not isinstance(head, PROJECTIONS) or part not in head:
        return False
    own = head[part]
    tolerance = 0.01
    if part == "weight" and isinstance(head, QuantizedLinear):
        scheme = head.group_size, head.bits, head.mode
        own = mx.dequantize(own, head.scales, head.get("biases"), *scheme)
        tolerance = 4 / 2**head.bits
    if own.shape != saved.shape:
        return False
    saved = saved.astype(mx.float32)
    return bool(mx.linalg.norm(saved - own) <= tolerance * mx.linalg.norm(saved))


def _pairs(stored: Mapping[str, mx.array], what: str) -> Iterator[tuple[str, mx.array, mx.array]]:
    halves: dict[str, dict[str, mx.array]] = {}
    for name, array in stored.items():
        found = _FACTOR.fullmatch(name)
        if not found or array.ndim < 2:
            raise LoadError(
                f"{what} holds {name}, which is no LoRA factor of a projection: merge the adapter "
                "into its base model"
            )
        halves.setdefault(found[1], {})[found[2] or found[3].lower()] = array
    for target, pair in halves.items():
        if len(pair) < 2:
            raise LoadError(f"{what} has only one of the two factors of {target}")
        yield target, pair["a"], pair["b"]


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def widths(projection: Module) -> tuple[int, int]:
    """Of its input and its output."""
    outputs, inputs = projection.weight.shape[-2:]
    return (inputs * 32 // projection.bits if "scales" in projection else inputs), outputs


def _misfit(module: Module, a: mx.array, b: mx.array) -> str | None:
    if module is None:
        return "is not in the model as mlx-lm builds it"
    if not isinstance(module, (*PROJECTIONS, SwitchLinear, QuantizedSwitchLinear)):
        return f"is of type {type(module).__name__}, and only projections can be adapted"
    experts = module.weight.shape[:-2]
    (inputs, outputs) = widths(module)
    rank = max(a.shape[-1], 1)
    wanted = (*experts, inputs, rank), (*experts, rank, outputs)
    if (a.shape, b.shape) != wanted:
        return f"has factors of {a.shape} and {b.shape}, not {wanted[0]} and {wanted[1]}"
    return None
