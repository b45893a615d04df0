"""What mlxrt does with each key that sentence-transformers reads from a checkpoint."""

from mlxrt.checkpoints.keys import KnownKeys

IDENTITY = ("torch.nn.modules.linear.Identity", "torch.nn.Identity")
TANH = ("torch.nn.modules.activation.Tanh", "torch.nn.Tanh")
# A score is always the sigmoid of the logit, so a checkpoint may ask for either of the two.
_SCORE_ACTIVATIONS = (*IDENTITY, "torch.nn.modules.activation.Sigmoid", "torch.nn.Sigmoid")
_ON_THE_POOLED_VECTOR = {
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding",),
}

# An entry of modules.json. `kwargs` names the arguments that a caller may pass to the module.
MODULE_ENTRY = KnownKeys(honoured=("type", "path"), inert=("idx", "name", "kwargs"))

# config_sentence_transformers.json
MODEL = KnownKeys(
    honoured=("prompts", "default_prompt_name", "truncate_dim"),
    inert=("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
    refused={
        "model_type": ("SentenceTransformer", "CrossEncoder"),
        "activation_fn": _SCORE_ACTIVATIONS,
    },
)

# The part of config.json that is not the architecture, and its `sentence_transformers` section.
CONFIG = KnownKeys(
    honoured=("architectures", "sentence_transformers", "is_causal", "max_position_embeddings"),
    refused={"sbert_ce_default_activation_function": _SCORE_ACTIVATIONS, "is_decoder": (False,)},
)
CONFIG_SECTION = KnownKeys(inert=("version",), refused={"activation_fn": _SCORE_ACTIVATIONS})

# sentence_bert_config.json, under any of its names
TRANSFORMER = KnownKeys(
    honoured=(
        *("max_seq_length", "do_lower_case", "processing_kwargs"),
        *("transformer_task", "modality_config", "module_output_name"),
        *("model_kwargs", "processor_kwargs", "config_kwargs"),
        *("model_args", "tokenizer_args", "config_args"),  # the older names of those three
    ),
    inert=("backend", "cache_dir", "unpad_inputs"),
    refused={
        "query_length": (),
        "document_length": (),
        "query_expansion": (),
        "tokenizer_name_or_path": (),
    },
)
# An entry of its `modality_config`.
MODALITY = KnownKeys(
    honoured=("method_output_name",),
    refused={"method": ("forward",), "format": ("flat", "structured", "auto")},
)
# Its `processing_kwargs`.
PROCESSING = KnownKeys(
    honoured=("text", "common", "chat_template"), inert=("audio", "image", "video")
)

# The sections below are passed on to transformers as arguments, so any key may be there.
_FETCHING = ("trust_remote_code", "subfolder", "token", "cache_dir", "revision", "local_files_only")
_PRECISION = ("dtype", "torch_dtype", "attn_implementation")
_PADDING = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")
_TRUNCATION = (True, "longest_first")

MODEL_ARGUMENTS = KnownKeys(
    inert=(
        *_FETCHING,
        *_PRECISION,
        *("add_pooling_layer", "device_map", "low_cpu_mem_usage", "use_cache"),
        *("safe_serialization", "use_safetensors"),
    )
)
CONFIG_ARGUMENTS = KnownKeys(inert=(*_FETCHING, *_PRECISION, "use_cache"))
TOKENIZER_ARGUMENTS = KnownKeys(
    honoured=("model_max_length",), inert=(*_FETCHING, "padding_side", "use_fast")
)
TEXT_ARGUMENTS = KnownKeys(
    honoured=("max_length",),
    inert=(*_PADDING, "logits_to_keep"),
    refused={"truncation": _TRUNCATION, "add_special_tokens": (True,)},
)
COMMON_ARGUMENTS = KnownKeys(inert=_PADDING, refused={"truncation": _TRUNCATION})
# Any other key of `chat_template` is a variable, which the template is given.
TEMPLATE_ARGUMENTS = KnownKeys(
    honoured=("chat_template", "add_generation_prompt", "tools", "documents"),
    inert=("padding", "return_tensors", "sanitize_control_tokens"),
    refused={
        "truncation": _TRUNCATION,
        "restore_suffix": (True,),
        "continue_final_message": (False,),
        "return_assistant_tokens_mask": (False,),
        "max_length": (),
        "tokenize": (),
        "return_dict": (),
        "tokenizer_kwargs": (),
    },
)

# The config.json in the folder of each module that follows the Transformer.
MODULES = {
    "Pooling": KnownKeys(
        honoured=(
            *("pooling_mode", "include_prompt"),
            *("pooling_mode_cls_token", "pooling_mode_mean_tokens", "pooling_mode_max_tokens"),
            *("pooling_mode_lasttoken", "pooling_mode_weightedmean_tokens"),
            "pooling_mode_mean_sqrt_len_tokens",
        ),
        inert=("embedding_dimension", "word_embedding_dimension"),
    ),
    "Dense": KnownKeys(
        inert=("in_features", "out_features", "bias", "init_weight", "init_bias"),  # weights decide
        refused={
            "activation_function": (*IDENTITY, *TANH),
            "use_residual": (False,),
            **_ON_THE_POOLED_VECTOR,
            "module_output_name": ("sentence_embedding", "scores"),
        },
    ),
    "Normalize": KnownKeys(refused=_ON_THE_POOLED_VECTOR),
    "LogitScore": KnownKeys(
        honoured=("true_token_id", "false_token_id"),
        refused={"module_input_name": ("causal_logits",)},
    ),
}
