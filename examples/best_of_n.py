"""Best of n with pruning: after every few tokens, the worse half is dropped."""

import mlxrt


def best_of(model, prompt, n, stride, max_tokens):
    """The reply with the highest mean log-probability among those that were kept."""
    tokens = model.tokenize(prompt)
    root = model.session()
    model.prefill({root: tokens})
    going = [root.fork() for _ in range(n)]
    logprobs = {session: [] for session in going}

    def mean(session):
        return sum(logprobs[session]) / max(len(logprobs[session]), 1)

    finished = []
    for _ in range(max_tokens // stride):
        streams = {s: s.stream(max_tokens=stride, temperature=0.8, logprobs=True) for s in going}
        going = []
        for session, stream in streams.items():
            reply = stream.result()
            logprobs[session] += [each.logprob for each in reply.logprobs]
            (going if reply.finish_reason == "length" else finished).append(session)
        going = sorted(going, key=mean, reverse=True)[: (len(going) + 1) // 2]
    return model.detokenize(max(finished + going, key=mean).tokens[len(tokens) :])


if __name__ == "__main__":
    with mlxrt.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(best_of(model, "Why is the sky blue?", n=4, stride=6, max_tokens=18))
