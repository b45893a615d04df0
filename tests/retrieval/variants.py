"""The tiny checkpoints, each with some of the settings that change its makers' output."""

from tests.retrieval import checkpoints

MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
TOKENIZER = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
SCORE = "1_LogitScore/config.json"
INSTRUCTION = "Find the name of a bird."

_CHAT = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif -%}"""
_CHAT_OF_PARTS = """\
{{- 'For A ' + (task or 'text') + ' in ' + colour -}}
{%- for message in messages %} <|im_start|>{{ message.content[0].text }}{% endfor -%}
<|endoftext|>"""
_WITHOUT_INSTRUCTION = "{{ messages[-2].content }}<|im_end|>{{ messages[-1].content }} Is it?"
QWENS_CHAT = """\
{%- set texts = namespace(system='Given a web search query, retrieve relevant passages that \
answer the query') -%}
{%- if messages[0].role == 'system' %}{% set texts.system = messages[0].content %}{% endif -%}
<|im_start|>system
Judge whether the Document meets the requirements based on the Query and the Instruct provided. \
Note that the answer can only be "yes" or "no".<|im_end|>
<|im_start|>user
<Instruct>: {{ texts.system }}
<Query>: {{ messages[-2].content }}
<Document>: {{ messages[-1].content }}<|im_end|>
<|im_start|>assistant
{{ '<think>\\n\\n</think>\\n\\n' }}"""


def modules(*kinds):
    """The content of modules.json, for a Transformer and these."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    return [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(zip(("Transformer", *kinds), paths, strict=True))
    ]


def modalities(task, form=None, **template_arguments):
    """The Transformer's settings. With a `form`, texts go through the chat template."""
    method_output, module_output = {
        "feature-extraction": ("last_hidden_state", "token_embeddings"),
        "sequence-classification": ("logits", "scores"),
        "text-generation": ("logits", "causal_logits"),
    }[task]
    text = {"method": "forward", "method_output_name": method_output}
    settings = {
        "transformer_task": task,
        "modality_config": {"text": text},
        "module_output_name": module_output,
    }
    if form:
        settings["modality_config"]["message"] = text | {"format": form}
        settings["processing_kwargs"] = {"chat_template": template_arguments}
    return settings


def cross_encoder(prompt):
    return {
        "model_type": "CrossEncoder",
        "activation_fn": "torch.nn.modules.linear.Identity",
        "prompts": {"query": prompt},
        "default_prompt_name": "query",
    }


_JUDGE_MODULES = modules("LogitScore")
_JUDGE_MODULES[1]["type"] = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
_JUDGE = {
    "modules.json": _JUDGE_MODULES,
    MODEL: cross_encoder("Is this the sky?"),
    TOKENIZER: {"model_max_length": 96},
    SCORE: {"true_token_id": 40, "false_token_id": 41, "module_input_name": "causal_logits"},
}

# By name: the checkpoint that it starts from, and the changes to its files.
EMBEDDERS = {
    "truncate-dim": ("bert", {MODEL: {"truncate_dim": 8}}),
    "chat-template": (
        "qwen3",
        {
            TRANSFORMER: modalities("feature-extraction", "flat", add_generation_prompt=True),
            TEMPLATE: _CHAT,
            "1_Pooling/config.json": {"include_prompt": False},
        },
    ),
    "chat-template-of-parts": (
        "bert",
        {
            TRANSFORMER: modalities("feature-extraction", "auto", colour="Red"),
            TEMPLATE: _CHAT_OF_PARTS,
            MODEL: {"default_prompt_name": "document"},
        },
    ),
    "unused-chat-template": ("qwen3", {TEMPLATE: _CHAT}),
    "marker-in-a-prompt": ("qwen3", {MODEL: {"prompts": {"query": "<|endoftext|>the query "}}}),
    "older-file-name": (
        "modernbert",
        {
            TRANSFORMER: None,
            "sentence_xlm-roberta_config.json": {"max_seq_length": 24, "do_lower_case": True},
        },
    ),
    "limit-in-tokenizer-args": (
        "bert",
        {TRANSFORMER: {"tokenizer_args": {"model_max_length": 24}}},
    ),
    "limit-in-processing-kwargs": (
        "bert",
        {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 24}}}},
    ),
    "cut-from-the-left": ("modernbert", {TOKENIZER: {"truncation_side": "left"}}),
    "dense-without-an-activation": (
        "xlm-roberta",
        {"2_Dense/config.json": '{"in_features": 32, "out_features": 64}'},
    ),
}
RERANKERS = {
    "own-prompt-and-tokens": (
        "qwen3",
        _JUDGE
        | {
            TRANSFORMER: modalities("text-generation", "flat", add_generation_prompt=True),
            TEMPLATE: _CHAT,
        },
    ),
    "one-token-and-a-named-template": (
        "qwen3",
        _JUDGE
        | {
            TRANSFORMER: modalities("text-generation", "flat", chat_template="pairs"),
            TOKENIZER: {
                "model_max_length": 96,
                "truncation_side": "left",
                "chat_template": [
                    {"name": "default", "template": _CHAT},
                    {"name": "pairs", "template": _WITHOUT_INSTRUCTION},
                ],
            },
            SCORE: {"true_token_id": 0, "false_token_id": None},
        },
    ),
    "judge-without-a-template": ("qwen3", _JUDGE | {TRANSFORMER: modalities("text-generation")}),
    "template-without-modules": ("qwen3", {TEMPLATE: _CHAT, TOKENIZER: {"model_max_length": 96}}),
    "classifier-with-a-prompt": (
        "bert",
        {
            "modules.json": modules(),
            MODEL: cross_encoder("the question is "),
            TRANSFORMER: modalities("sequence-classification"),
            TOKENIZER: {"truncation_side": "left"},
        },
    ),
    "classifier-with-a-template": (
        "bert",
        {
            "modules.json": modules(),
            MODEL: cross_encoder("Is it?"),
            TRANSFORMER: modalities("sequence-classification", "flat"),
            TEMPLATE: _CHAT,
        },
    ),
    "no-token-types": ("bert", {TOKENIZER: {"model_input_names": ["input_ids", "attention_mask"]}}),
}


# Rerankers whose score comes from a head of another kind.
HEADS = {
    "qwen3-classifier": checkpoints.write_decoder_classifier,
    "pooled-cross-encoder": checkpoints.write_pooled_reranker,
}


def write(parent, name):
    if name in HEADS:
        return HEADS[name](parent / name)
    if name in EMBEDDERS:
        base, changes = EMBEDDERS[name]
        folder = checkpoints.write_embedder(parent / name, base)
    else:
        base, changes = RERANKERS[name]
        folder = checkpoints.write_reranker(parent / name, base)
    return checkpoints.change(folder, changes)
