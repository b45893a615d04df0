"""Downloads from the Hugging Face hub.

All files come from one commit, and a name is pointed at it only once it is whole. They come one at
a time on the caller's thread, so that Ctrl-C stops a download at once.
"""

import platform
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import tqdm

from mlxrt.checkpoints import files, fit, heads, hub_cache, other_formats, recipe_files
from mlxrt.checkpoints.hub_errors import explained
from mlxrt.errors import LoadError, OutOfMemory, format_bytes
from mlxrt.system import terminal
from mlxrt.system.awake import Wakefulness

_LISTING_TIMEOUT = 30
_OPTIONAL_TIMEOUT = 5  # for a listing that a model on disk can do without
_PLAIN_FLOATS = {"F32", "F16", "BF16"}


class _Commit:
    """A repository's files at one commit, and one progress bar for those that are fetched."""

    def __init__(self, repository: str, commit: str, sizes: dict[str, int], progress: bool) -> None:
        self.repository = repository
        self.sizes = sizes
        self.folder = hub_cache.folder_of(repository) / "snapshots" / commit
        self._progress = progress

    def missing(self, names: Iterable[str]) -> list[str]:
        listed = (name for name in dict.fromkeys(names) if name in self.sizes)
        return [name for name in listed if not (self.folder / name).is_file()]

    def keep_listing(self, small_file: str) -> None:
        """Only this call makes the client keep the list of files, which tells what is whole."""
        huggingface_hub.snapshot_download(
            self.repository,
            revision=self.folder.name,
            allow_patterns=[small_file],
            tqdm_class=_Silent,
        )

    def fetch(self, names: Iterable[str], *, shown: bool = False) -> list[str]:
        """Those that the commit has and the folder lacks. Returns them."""
        missing = self.missing(names)
        total = sum(self.sizes[name] for name in missing)
        is_shown = shown and self._progress and total > 0
        style = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
        bar: Any = (tqdm if is_shown else _Silent)(desc=self.repository, total=total, **style)

        class Part(_Silent):
            def update(self, n: float | None = 1) -> None:
                bar.update(n)

            def update_transfer(self, n: float | None = 1) -> None:
                """With this, the client opens no second bar for the bytes on the wire."""

            def set_transfer_postfix_str(self, *text: object, **options: object) -> None:
                pass

        with closing(bar):
            for name in missing:
                done = bar.n + self.sizes[name]
                huggingface_hub.hf_hub_download(
                    self.repository, name, revision=self.folder.name, tqdm_class=Part
                )
                bar.update(done - bar.n)  # a file that another commit has is not transferred
        return missing


class _Silent(tqdm):
    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(
    name: str,
    *,
    progress: bool,
    budget: int | None,
    check: Callable[[Path], None],
    takes_adapter: bool = False,
) -> Path:
    """Fetch a name's latest commit. `check` sees its settings, and may raise before the weights."""
    repository, revision = hub_cache.split(name)
    with explained(name), Wakefulness():
        info = huggingface_hub.HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=_LISTING_TIMEOUT
        )
        commit = _Commit(repository, str(info.sha), _sizes(info), progress)
        is_adapter = files.ADAPTER_CONFIG in commit.sizes and "config.json" not in commit.sizes
        if is_adapter and takes_adapter:
            with _becoming(name, commit):
                _fetch_adapter(commit)
        else:
            _check_format(name, info)
            with _becoming(name, commit):
                weights = _weights_that_fit(commit, info, budget)
                _check_disk(commit, weights, may_ask=progress)
                _fetch_model(commit, weights, check)
    return commit.folder


@contextmanager
def _becoming(name: str, commit: _Commit) -> Iterator[None]:
    with hub_cache.changing(commit.repository):
        if not commit.folder.exists():
            hub_cache.mark_spare(commit.repository, commit.folder.name)
        yield
        hub_cache.point(name, commit.folder.name)


def _sizes(info: huggingface_hub.ModelInfo) -> dict[str, int]:
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _check_format(name: str, info: huggingface_hub.ModelInfo) -> None:
    sizes = _sizes(info)
    if "config.json" in sizes and (files.INDEX in sizes or files.weight_names(sizes, {})):
        return
    if other_formats.holds_gguf(sizes):
        original = info.card_data.base_model if info.card_data else None
        raise other_formats.gguf_error(name, original)
    raise LoadError(f"{name} {files.why_no_model(sizes)}")


def _fetch_adapter(commit: _Commit) -> None:
    if not commit.sizes.keys() & files.ADAPTER_WEIGHTS:
        raise LoadError(f"the adapter {commit.repository} has no weights as safetensors")
    commit.fetch(filter(files.is_setting, commit.sizes))
    commit.fetch(files.ADAPTER_WEIGHTS, shown=True)


def _fetch_model(commit: _Commit, weights: list[str], check: Callable[[Path], None]) -> None:
    folder = commit.folder
    commit.keep_listing("config.json")
    commit.fetch(filter(files.is_setting, commit.sizes))
    commit.fetch(_module_settings(folder))
    check(folder)
    more = [heads.MTP_FILE, files.TEMPLATE_ASIDE, *_module_weights(folder)]
    # Weights come last, so their presence shows that a download was completed.
    commit.fetch([*more, *weights], shown=True)


def _weights_that_fit(
    commit: _Commit, info: huggingface_hub.ModelInfo, budget: int | None
) -> list[str]:
    commit.fetch([files.INDEX])
    index = files.read_json(commit.folder / files.INDEX)
    weights = files.weight_names(commit.sizes, index)
    if not weights:
        raise LoadError(f"{commit.repository} {files.why_no_model(commit.sizes)}")
    needed = sum(commit.sizes.get(name, 0) for name in weights)
    if budget is None or needed <= budget or not commit.missing(weights):
        return weights
    in_memory = needed - _bytes_left_on_disk(commit, weights, index)
    if in_memory > budget:
        by_type = info.safetensors.parameters if info.safetensors else {}
        parameters = sum(by_type.values()) if by_type.keys() <= _PLAIN_FLOATS else 0
        cure = fit.how_to_shrink(commit.repository, parameters, budget)
        raise OutOfMemory(commit.repository, in_memory, budget, cure)
    return weights


def _bytes_left_on_disk(commit: _Commit, weights: Iterable[str], index: dict[str, Any]) -> int:
    """Of the tensors that need not be loaded. Only the headers of their files are fetched."""
    listed = files.weight_map(index)
    holders = {file for name, file in listed.items() if fit.may_stay_on_disk(name)}
    sizes = {}
    for file in holders if listed else weights:
        header = huggingface_hub.HfApi().parse_safetensors_file_metadata(
            commit.repository, file, revision=commit.folder.name
        )
        for name, tensor in header.tensors.items():
            sizes[name] = tensor.data_offsets[1] - tensor.data_offsets[0]
    return sum(sizes.values()) - fit.least_bytes(sizes)


def _check_disk(commit: _Commit, weights: list[str], *, may_ask: bool) -> None:
    nearest = next(folder for folder in commit.folder.absolute().parents if folder.exists())
    needed = sum(commit.sizes[name] for name in commit.missing(weights))
    free = shutil.disk_usage(nearest).free
    if needed <= free:
        return
    shortage = (
        f"{commit.repository} needs {format_bytes(needed)} of disk, but {nearest} has "
        f"{format_bytes(free)}"
    )
    cure = "make room, or point HF_HOME at another disk"
    if platform.system() == "Darwin":  # its count leaves out tens of GB that it can purge
        question = f"{shortage}, beside what macOS can purge. Download it anyway?"
        if may_ask and terminal.can_ask() and terminal.agrees(question):
            return
        cure += ", or run mlxrt pull at a terminal to count on what macOS can purge"
    raise LoadError(f"{shortage}: {cure}")


def fetch_modules(name: str, folder: Path) -> bool:
    """Add the sentence-transformers files that another program left out of a cached revision.

    transformers fetches none of them, and they may hold prompts, a pooling or a reranker's
    tokens. It gives whether any were added.
    """
    repository = hub_cache.split(name)[0]
    if folder.parent != hub_cache.folder_of(repository) / "snapshots":
        return False
    listed = _listing(repository, folder)
    if recipe_files.MODULE_LIST not in listed:
        return False
    settings = [
        recipe_files.MODULE_LIST,
        recipe_files.MODEL_SETTINGS,
        *recipe_files.TRANSFORMER_SETTINGS,
        *(file for file in listed if file.endswith(".jinja") and files.is_setting(file)),
    ]
    commit = _Commit(repository, folder.name, dict.fromkeys(listed, 0), progress=False)
    with explained(name):
        added = commit.fetch(settings)
        added += commit.fetch([*_module_settings(folder), *_module_weights(folder)])
    return bool(added)


def _listing(repository: str, folder: Path) -> list[str]:
    """The files of a cached revision. The hub is asked once, and only if modules.json is absent."""
    listed = hub_cache.listed_files(repository, folder.name)
    if listed is not None or (folder / recipe_files.MODULE_LIST).exists():
        return listed or []
    with suppress(Exception):  # Without the hub, it is a conversion as far as anyone can tell.
        api = huggingface_hub.HfApi()
        info = api.model_info(repository, revision=folder.name, timeout=_OPTIONAL_TIMEOUT)
        _Commit(repository, folder.name, {}, progress=False).keep_listing("config.json")
        return list(_sizes(info))
    return []


def _module_settings(folder: Path) -> list[str]:
    return recipe_files.module_files(folder, "config.json")


def _module_weights(folder: Path) -> list[str]:
    return recipe_files.module_files(folder, files.SINGLE_FILE)


def download_bytes(repository: str) -> int | None:
    """Of its weights, if the hub answers at once."""
    try:
        api = huggingface_hub.HfApi()
        info = api.model_info(repository, files_metadata=True, timeout=_OPTIONAL_TIMEOUT)
    except Exception:  # The hub's client lets those of its transports through.
        return None
    sizes = _sizes(info)
    return sum(sizes[name] for name in files.weight_names(sizes, {}))
