"""Beam search under a regex. All beams share each pass, and their common prefix."""

import mlxrt


def beam_search(model, prompt, width, max_tokens, regex=None):
    """The best sequences, as (log-probability, tokens), best first."""
    root = model.session()
    model.prefill({root: prompt})
    root.constrain(regex=regex)
    beams = [(0.0, root)]
    finished = []
    for _ in range(max_tokens):
        options = [
            (score + choice.logprob, session, choice.token)
            for score, session in beams
            for choice in session.pending.top(width)
        ]
        options.sort(key=lambda option: -option[0])
        going = []
        rows = []
        for score, session, token in options[:width]:
            if token in model.info.end_tokens:
                finished.append((score, session.tokens[len(prompt) :]))
                continue
            if any(row.session is session for row in rows):  # only a second child needs a fork
                session = session.fork()
            going.append((score, session))
            rows.append(mlxrt.DecodeInput(session, session.pending.token, force=token))
        beams = going  # a session that is dropped closes itself
        if not beams:
            break
        model.decode(rows)
    finished += [(score, session.tokens[len(prompt) :]) for score, session in beams]
    return sorted(finished, reverse=True)[:width]


if __name__ == "__main__":
    with mlxrt.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        prompt = model.tokenize("When did people first land on the Moon? Give the date.")
        for score, tokens in beam_search(model, prompt, 4, 16, r"[A-Z][a-z]+ \d\d?, \d{4}"):
            print(f"{score:6.2f} {model.detokenize(tokens)}")
