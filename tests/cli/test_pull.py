"""`mlxrt pull` when it is interrupted, when the hub changes, and with revisions and adapters."""

import json
import random
import shutil
import signal
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

import mlxrt
from mlxrt.checkpoints import hub_cache
from mlxrt.checkpoints.finding import locate, on_disk
from mlxrt.client import running
from tests import forks
from tests.adapters import greedy, write_adapters
from tests.mock_hub import REPOSITORY
from tests.polling import until

WEIGHTS = "model.safetensors"
# A suite run in the background ignores SIGINT, and its children would inherit that.
PULL = f"""
import signal
from mlxrt.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main(["pull", "{REPOSITORY}"])
"""


@pytest.fixture(autouse=True)
def _only_our_models(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def start_pull(hub, tmp_path):
    def start():
        with (tmp_path / "log").open("a") as log:
            command = [sys.executable, "-c", PULL]
            return forks.start(command, stdout=log, stderr=log, env=hub.environment)

    return start


def contents(name=REPOSITORY):
    folder = hub_cache.model(name)
    return folder and {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_holds_only(files):
    """Whole, with nothing else of any size, and sound in the eyes of the hub's own client."""
    assert contents() == files
    blobs = (hub_cache.folder_of(REPOSITORY) / "blobs").iterdir()
    assert sorted(blob.read_bytes() for blob in blobs) == sorted(set(files.values()))
    scanned = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE)
    [repository] = scanned.repos
    assert [each.refs for each in repository.revisions] == [{"main"}] and not scanned.warnings


def push(hub, checkpoint, seed):
    hub.publish(checkpoint(seed=seed))
    hub.files["notes.json"] = json.dumps({"seed": seed}).encode()


def test_a_pull_killed_at_any_point_ends_in_a_whole_model_and_no_orphan(
    run, hub, checkpoint, start_pull
):
    choose = random.Random(0)
    processes, countdown = [], [0]

    def maybe_kill(_):
        countdown[0] -= 1
        if countdown[0] == 0:
            until(lambda: processes)[0].kill()

    hub.on_request = hub.halfway = maybe_kill
    for attempt in range(10):
        if attempt % 2:
            shutil.rmtree(hub.cache)
        before = contents()
        push(hub, checkpoint, attempt % 2 + 1)
        hub.files["notes.json"] += b" " * attempt
        countdown[0] = choose.randint(1, 18 if before is None else 12)
        processes[:] = [start_pull()]
        assert processes[0].wait(60) == -signal.SIGKILL
        processes.clear()
        assert contents() in (before, hub.files)
        if choose.random() < 0.5:
            push(hub, checkpoint, 0)
        assert run("pull", REPOSITORY).code == 0
        assert_holds_only(hub.files)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_stops_a_download_that_would_never_end(run, hub, start_pull, ending):
    blobs = hub_cache.folder_of(REPOSITORY) / "blobs"
    is_stalled, is_over = threading.Event(), threading.Event()
    hub.halfway = lambda name: name == WEIGHTS and (is_stalled.set(), is_over.wait(100))
    process = start_pull()
    assert is_stalled.wait(60)
    process.send_signal(ending)
    assert process.wait(8) != 0  # sooner than the client's own time-out
    is_over.set()
    assert len(list(blobs.glob("*.incomplete"))) == (ending == signal.SIGKILL)
    hub.served.clear()
    assert run("pull", REPOSITORY).code == 0 and hub.served == [WEIGHTS]
    assert_holds_only(hub.files)


@pytest.mark.parametrize("ref", ["absent", "moved"])
def test_a_whole_snapshot_runs_and_is_listed_whatever_its_ref_says(run, hub, checkpoint, ref):
    folder = locate(REPOSITORY, progress=False).path
    if ref == "absent":
        (folder.parents[1] / "refs/main").unlink()
    else:
        push(hub, checkpoint, 1)
        huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
    hub.requests.clear()
    assert [each.path for each in on_disk()] == [folder]
    assert run("run", REPOSITORY, "Hi", "--max-tokens", 1).code == 0 and hub.requests == []


@pytest.mark.parametrize("has_listing", [False, True])
def test_a_missing_template_is_fetched(run, hub, has_listing):
    if has_listing:
        huggingface_hub.snapshot_download(REPOSITORY, ignore_patterns=["*.jinja"])
        locate(REPOSITORY, progress=False)
    else:
        for name in hub.files.keys() - {"chat_template.jinja"}:
            huggingface_hub.hf_hub_download(REPOSITORY, name)
        run("pull", REPOSITORY)
    assert contents() == hub.files and hub.served.count(WEIGHTS) == 1


def test_a_push_during_a_download_mixes_no_commits(run, hub, checkpoint):
    first = dict(hub.files)
    hub.halfway = lambda name: name == "config.json" and push(hub, checkpoint, 1)
    run("pull", REPOSITORY)
    assert contents() == first != hub.files


def test_pulling_again_updates_and_the_old_one_works_until_then(run, hub, checkpoint):
    run("pull", REPOSITORY)
    first = dict(hub.files)
    assert "is up to date" in run("pull", "tin").err
    push(hub, checkpoint, 1)
    hub.cut_off = WEIGHTS
    assert "was not updated" in run("pull", REPOSITORY).err and contents() == first
    hub.cut_off = None
    assert "Updated" in run("pull", REPOSITORY).err
    assert_holds_only(hub.files)


def test_an_update_leaves_a_running_server_its_folder(run, hub, checkpoint):
    folder = locate(REPOSITORY, progress=False).path
    push(hub, checkpoint, 1)
    with running.announced(running.Server("http://127.0.0.1:1", None, {"a": REPOSITORY})):
        assert "Restart it" in run("pull", REPOSITORY).err
    assert locate(folder).tensors and contents() == hub.files
    run("pull", REPOSITORY)
    assert_holds_only(hub.files)


@pytest.mark.parametrize("by_tag", [False, True])
def test_a_pinned_revision_stays_as_it_is(run, hub, checkpoint, by_tag):
    first = dict(hub.files)
    hub.tags["v1"] = hub.commit()
    revision = "v1" if by_tag else hub.commit()
    pin = f"{REPOSITORY}@{revision}"
    run("pull", REPOSITORY)
    assert f"{pin} is on disk" in run("pull", f"{hub.url}/{REPOSITORY}/tree/{revision}").err
    push(hub, checkpoint, 1)
    run("pull", f"{hub.url}/{REPOSITORY}?library=mlx")
    assert (contents(pin), contents()) == (first, hub.files)
    assert [each.name for each in on_disk()] == [REPOSITORY, pin]
    assert run("run", f"tin@{revision}", "Hi", "--max-tokens", 1).code == 0
    assert "has no branch, tag or commit 'v2'" in run("pull", f"{REPOSITORY}@v2").err
    assert "there is no folder" in run("pull", f"{REPOSITORY}@../../x").err
    assert run("rm", pin, "--yes").code == 0
    assert_holds_only(hub.files)


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (401, "Invalid credentials in Authorization header"),
        (401, 'User Access Token "laptop" is expired'),
        (403, "Please enable access to public gated repositories in your token's settings"),
    ],
)
def test_a_refused_token_gets_the_hubs_reason(run, hub, status, reason):
    hub.refusal = status, {"X-Error-Message": reason}
    told = run("pull", REPOSITORY).err
    assert reason in told and "network" not in told


def test_rm_of_a_link_to_another_disk_says_what_went(run, tmp_path):
    run("pull", REPOSITORY)
    folder = hub_cache.folder_of(REPOSITORY)
    folder.symlink_to(folder.rename(tmp_path / "disk"))
    told = run("rm", REPOSITORY, "--yes").err
    assert "(0 B)" in told and f"stay in {tmp_path / 'disk'}" in told
    assert hub_cache.repositories() == [] and any((tmp_path / "disk/blobs").iterdir())


def test_an_adapter_is_pulled_and_then_found_by_its_id(run, hub, checkpoint, tmp_path, home):
    folders, stock = write_adapters(checkpoint(), tmp_path)
    hub.publish(folders["sql"])
    flags = ("generate", "Hi", "-m", checkpoint(), "--max-tokens", 8, "--temp", 0)
    assert "`mlxrt pull`" in run(*flags, "--adapter", REPOSITORY).err
    assert f"--adapter {REPOSITORY}" in run("pull", REPOSITORY).err
    hub.requests.clear()
    expected = run(*flags, "--adapter", folders["sql"]).out
    assert run(*flags, "--adapter", REPOSITORY).out == expected != run(*flags).out
    (home / "settings.toml").write_text(f'adapter = "{REPOSITORY}"')
    assert run(*flags).out == expected
    with mlxrt.load(checkpoint(), adapters={"sql": REPOSITORY}) as model:
        reply = model.generate([40, 41, 42], adapter="sql", temperature=0, max_tokens=8)
    assert reply.tokens == greedy(stock["sql"], [40, 41, 42]) and hub.requests == []


def test_offline_a_whole_model_is_not_called_incomplete(hub, run, monkeypatch):
    assert run("pull", REPOSITORY).code == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "is on disk but was not updated" in " ".join(run("pull", REPOSITORY).err.split())
