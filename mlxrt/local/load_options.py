"""The keywords of `mlxrt.load`, checked before anything is fetched."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlxrt.api.options import check_switch, checked_count, checked_path
from mlxrt.errors import InvalidArgument
from mlxrt.loading.adapters import weights_file
from mlxrt.memory.budget import MemoryBudget
from mlxrt.ranks.launch import is_launched
from mlxrt.speculation.registry import check_default


@dataclass(frozen=True)
class LoadOptions:
    adapter: str | Path | None = None
    adapters: Mapping[str, str | Path] | None = None
    kv_bits: int | None = None
    dtype: str | None = None
    max_context: int | None = None
    memory_limit: int | MemoryBudget | None = None
    cache_dir: str | Path | None = None
    cache_dir_limit: int | None = None
    prefix_cache_limit: int | None = None
    prefill_chunk: int | None = None
    draft_model: str | Path | None = None
    speculation: str = "auto"
    trust_remote_code: bool = False
    wire_memory: bool = True
    sharding: str | None = None
    overlap: bool | None = None
    share_prefixes: bool | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        lowest = {
            "max_context": 1,
            "prefill_chunk": 1,
            "cache_dir_limit": 0,
            "prefix_cache_limit": 0,
        }
        for name, low in lowest.items():
            if (value := getattr(self, name)) is not None:
                checked_count(name, value, low)
        for path in (self.adapter, self.cache_dir):
            if path is not None:
                checked_path(path)
        if self.adapters is not None:
            self._check_adapters(self.adapters)
        check_default(self.speculation, self.draft_model is not None)
        if self.kv_bits not in (None, 4, 8):
            raise InvalidArgument(f"kv_bits must be 4 or 8, not {self.kv_bits!r}")
        if self.cache_dir_limit is not None and self.cache_dir is None:
            raise InvalidArgument("cache_dir_limit needs a cache_dir")
        check_switch("trust_remote_code", self.trust_remote_code)
        if not isinstance(self.share_prefixes, bool | None):
            raise InvalidArgument("share_prefixes must be True, False or None")
        if self.sharding not in (None, "tensor", "pipeline"):
            raise InvalidArgument(f"sharding must be tensor or pipeline, not {self.sharding!r}")
        if self.sharding and not is_launched():
            raise InvalidArgument("sharding needs several ranks: start them with mlx.launch")
        if self.cache_dir is not None and is_launched():
            raise InvalidArgument("cache_dir is not available for a model that is split over ranks")

    def _check_adapters(self, adapters: object) -> None:
        if not isinstance(adapters, Mapping):
            raise InvalidArgument('adapters maps names to folders, like {"sql": "adapters/sql"}')
        for name, folder in adapters.items():
            if not (isinstance(name, str) and name.strip() and name.isprintable()):
                raise InvalidArgument(f"an adapter's name must be printable text, not {name!r:.40}")
            weights_file(checked_path(folder))
        if adapters and self.adapter is not None:
            raise InvalidArgument("give one adapter without a name, or a name to every adapter")
        if adapters and is_launched():
            raise InvalidArgument(
                "named adapters are not available for a model that is split over ranks"
            )
