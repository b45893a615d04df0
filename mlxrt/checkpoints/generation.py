"""What a checkpoint's generation_config.json asks of every reply."""

from pathlib import Path
from typing import TypeVar

from mlxrt.checkpoints import files
from mlxrt.checkpoints.config import Config, text_section
from mlxrt.checkpoints.keys import KnownKeys
from mlxrt.errors import LoadError

T = TypeVar("T")

FILE = "generation_config.json"

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
_TOKENS = ("suppress_tokens", "bad_words_ids", "stop_strings", "eos_token_id")
KEYS = KnownKeys(
    honoured=(*_SAMPLING, *_TOKENS, "repetition_penalty"),
    inert=(
        # How long a reply may be, and how many there are, is the caller's to say.
        *("max_length", "max_new_tokens", "max_time", "forced_eos_token_id"),
        "num_return_sequences",
        # They act only in a beam search, or on a model with an encoder.
        *("early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups"),
        *("decoder_start_token_id", "low_memory"),
        # They say how transformers computes, and what it returns.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        *("prefill_chunk_size", "renormalize_logits", "remove_invalid_values"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("return_dict_in_generate", "pad_token_id", "bos_token_id"),
        *("transformers_version", "_from_model_config", "_commit_hash"),
        # Its own speculation.
        *("use_mtp", "is_assistant", "speculation_type", "prompt_lookup_num_tokens"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "max_matching_ngram_size"),
        *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
        *("assistant_ensemble_weight", "target_lookbehind"),
    ),
    refused={
        **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), (1,)),
        **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
        **dict.fromkeys(("begin_suppress_tokens", "sequence_bias", "force_words_ids"), ([],)),
        **dict.fromkeys(("top_h", "dola_layers", "constraints", "watermarking_config"), ()),
        **dict.fromkeys(("forced_bos_token_id", "exponential_decay_length_penalty"), ()),
        "min_length": (0, 1),
        "min_new_tokens": (0,),
        "token_healing": (False,),
    },
)


def read(folder: Path, config: Config) -> Config:
    """A checkpoint from before the file existed has these settings in its config.json."""
    if (folder / FILE).exists():
        return files.read_json(folder / FILE)
    stated = text_section(config) | config
    # Old configs list transformers' defaults, greedy among them, which nobody chose.
    unchosen = () if stated.get("do_sample") else _SAMPLING
    keys = (*KEYS.honoured, *KEYS.refused)
    return {key: stated[key] for key in keys if key in stated and key not in unchosen}


def check(name: str, settings: Config) -> None:
    """Refuse what would make the replies differ from those that the checkpoint's makers get."""
    from transformers import GenerationConfig

    # A key that transformers does not read either is a note for some other program.
    read_keys = vars(GenerationConfig())
    read_settings = {key: value for key, value in settings.items() if key in read_keys}
    what = f"the generation config of {name}"
    cure = "remove that key to run the model without it"
    KEYS.check(read_settings, what, cure)
    if any(len(words) != 1 for words in _listed(settings, "bad_words_ids", list)):
        raise LoadError(
            f"{what} has bad_words_ids of several tokens, which mlxrt cannot ban: {cure}"
        )


def banned_tokens(settings: Config) -> list[int]:
    bad_words = [token for (token,) in _listed(settings, "bad_words_ids", list)]
    return [*_listed(settings, "suppress_tokens", int), *bad_words]


def stop_strings(settings: Config) -> tuple[str, ...]:
    return tuple(_listed(settings, "stop_strings", str))


def _listed(settings: Config, key: str, kind: type[T]) -> list[T]:
    value = settings.get(key) or []
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, kind) for each in values):
        raise LoadError(f"{key} in {FILE} cannot be {value!r:.60}")
    return values
