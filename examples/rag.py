"""Answer from your own documents: embed, search, rerank, and ask."""

import mlxrt

DOCUMENTS = [
    "The office is closed on Fridays.",
    "Parking permits cost 40 euros a month.",
    "The canteen serves lunch from noon until two.",
    "Visitors must sign in at the front desk.",
]


def answer(model, question):
    with mlxrt.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        similarities = embedder.embed(DOCUMENTS) @ embedder.embed([question])[0]
    near = [DOCUMENTS[index] for index in similarities.argsort()[::-1][:3]]
    with mlxrt.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
        [(best, _score)] = reranker.rerank(question, near, top_n=1)
    system = f"Answer from this note alone: {near[best]}"
    reply = model.generate(question, system=system, temperature=0, max_tokens=20)
    return f"{reply.text}\nSource: {near[best]}"


if __name__ == "__main__":
    with mlxrt.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(answer(model, "How much is parking?"))
