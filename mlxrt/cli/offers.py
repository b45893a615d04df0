"""Offers the drafter that is known for a model. Nothing is downloaded unasked."""

from contextlib import suppress

from mlxrt.errors import LoadError, format_bytes
from mlxrt.system import paths
from mlxrt.system.terminal import agrees, can_ask, notice


def offer_drafter(model: str, *, once: bool) -> None:
    from mlxrt.checkpoints import drafters, hub
    from mlxrt.checkpoints.finding import locate

    drafter = drafters.to_offer_for(model)
    if drafter is None:
        return
    mark = paths.state_dir() / "offered" / drafter.replace("/", "--")
    size = None if once and mark.exists() else hub.download_bytes(drafter)
    if size is None:
        return
    offer = f"The drafter {drafter} ({format_bytes(size)}) can make its replies faster."
    if not can_ask():
        notice(f"{offer} To use it, run: mlxrt pull {drafter}")
        return
    with suppress(OSError):
        mark.parent.mkdir(0o700, parents=True, exist_ok=True)
        mark.touch()
    if agrees(f"{offer} Download it?"):
        try:
            locate(drafter, drafter=True)
        except LoadError as error:
            notice(f"Going on without it: {error}")
