"""Classifier-free guidance: lean away from what the model would say without the instruction."""

import mlxrt


def guided(model, prompt, plain_prompt, scale, max_tokens):
    with model.session() as wanted, model.session() as plain:
        model.prefill({wanted: model.tokenize(prompt), plain: model.tokenize(plain_prompt)})
        tokens = []
        for _ in range(max_tokens):
            base = plain.pending.logits
            token = int((base + scale * (wanted.pending.logits - base)).argmax())
            if token in model.info.end_tokens:
                break
            tokens.append(token)
            model.decode(
                [
                    mlxrt.DecodeInput(each, each.pending.token, force=token)
                    for each in (wanted, plain)
                ]
            )
    return model.detokenize(tokens)


if __name__ == "__main__":
    with mlxrt.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(guided(model, "Describe the sea, sadly.", "Describe the sea.", 1.5, 16))
