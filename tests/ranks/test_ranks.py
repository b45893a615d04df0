"""`mlxrt.load` on two ranks, against stock mlx-lm and against a single process."""

import json
import subprocess
import sys

import pytest

import mlxrt
from mlxrt.checkpoints.finding import locate
from tests.engine.support import solo
from tests.polling import until
from tests.ranks import scripts
from tests.ranks.support import launch, result_of, script

HYBRID = {"num_hidden_layers": 5, "full_attention_interval": 2}


@pytest.mark.parametrize(
    ("name", "options", "method"),
    [
        ("features", {}, "tensor"),
        ("features_with_other_slabs", {"sharding": "pipeline"}, "pipeline"),
    ],
)
def test_a_hybrid_model_keeps_every_feature(checkpoint, name, options, method):
    folder, draft = checkpoint("qwen3_5", **HYBRID), checkpoint("llama")
    split = result_of(name, folder, draft_model=draft, **options)
    with mlxrt.load(folder, draft_model=draft) as model:
        whole = scripts.features(lambda: model)

    assert split["outcome"] == whole["outcome"]
    assert split["outcome"]["crowd"][0] == solo(folder, scripts.PROMPTS[0], scripts.COUNTS[0])
    assert split["outcome"]["again"][1], "the prefix cache was not used"
    assert split["outcome"]["drafted"][1], "nothing was drafted"
    assert split["outcome"]["branches"][1:] == [True, 0], "no prefix was shared and then copied"
    assert (split["tier"], split["faults"]) == ("hybrid", 0)
    assert method in split["tier_reason"]
    assert split["weight_bytes"] < 0.8 * whole["weight_bytes"]


def test_a_pass_that_one_rank_cannot_build_is_survived(checkpoint):
    """With one KV head, the model is split as a pipeline."""
    folder = checkpoint("qwen2", num_key_value_heads=1)
    result = result_of("faults", folder, kv_bits=8)
    with mlxrt.load(folder, kv_bits=8) as model:
        replies = [model.generate(prompt, **scripts.greedy(3)) for prompt in scripts.PROMPTS[1:3]]

    assert result["tokens"] == [list(reply.tokens) for reply in replies]
    assert result["faults"] == 2
    assert result["second"].startswith("LoadError: ranks run one model")


def test_a_rank_killed_during_a_pass_fails_every_request(checkpoint):
    with script("death", checkpoint("llama")) as (first, _):
        assert first.exit_code() == 1
        errors = json.loads(first.out.read_text())
    assert [error.partition(":")[0] for error in errors] == ["EngineFailure"] * 4


def test_a_model_too_large_for_one_rank_loads_and_its_follower_dies_with_rank_0(checkpoint):
    folder = checkpoint("llama")
    limit = locate(folder).weight_bytes("float32") - 1  # each rank needs only its share
    with script("linger", folder, memory_limit=limit) as (first, second):
        until(lambda: first.out.read_text() or first.process.poll())
        assert first.out.read_text() == "loaded\n", first.err.read_text()
        first.process.kill()
        assert second.exit_code() == 1
        assert "mlxrt rank 1: a rank has" in second.err.read_text()


def test_a_model_that_cannot_be_split_is_refused_on_every_rank(checkpoint):
    folder = checkpoint("llama", num_attention_heads=3, num_key_value_heads=3)
    with launch(2, "mlxrt", "generate", "--model", folder, "hello") as ranks:
        for rank in ranks:
            assert rank.exit_code() == 1
            said = " ".join(rank.err.read_text().split())
            assert "cannot be split over 2 ranks" in said
            assert "num_attention_heads is 3" in said
            assert "Traceback" not in said


@pytest.mark.parametrize(("sharding", "reason"), [("tensor", "mlx.launch"), ("both", "must be")])
def test_sharding_is_checked(checkpoint, sharding, reason):
    with pytest.raises(mlxrt.InvalidArgument, match=reason):
        mlxrt.load(checkpoint("llama"), sharding=sharding)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["serve", "-m", "a/b", "-m", "a/c"], "ranks serve one model"),
        (["serve", "--idle-unload", "5m"], "ranks serve one model"),
        (["generate", "--cache-dir", "unused", "hello"], "cache_dir is not available"),
    ],
)
def test_what_ranks_cannot_do_is_refused_before_they_meet(flags, reason, monkeypatch, capsys):
    from mlxrt.cli import main
    from mlxrt.ranks import launch

    monkeypatch.setattr(launch, "ports", lambda: frozenset({1}))
    with pytest.raises(SystemExit):
        main(flags)
    assert reason in capsys.readouterr().err


def test_a_single_process_neither_joins_nor_imports_the_ranks(checkpoint):
    code = "import sys, mlxrt; mlxrt.load(sys.argv[1]); sys.exit('mlxrt.ranks.link' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, checkpoint("llama")], check=True)
