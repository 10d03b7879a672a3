"""Rank sentences by how close they are in meaning to a query, with all-MiniLM-L6-v2.

python examples/rank_sentences.py [QUERY [SENTENCE...]]
"""

import argparse
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import onnx_gpu

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner sells rye bread on Fridays.",
    "She ran the marathon in under three hours.",
    "Fusing GPU kernels cuts the latency of deep learning inference.",
    "The night train to Vienna leaves from platform nine.",
    "Half precision speeds up most machine learning models.",
]


def tokenize(texts: Sequence[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(texts, padding=Padding(), truncation=Truncation(MAX_TOKENS))
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def embed(session: onnx_gpu.InferenceSession, texts: Sequence[str]) -> NDArray[np.float64]:
    """A unit vector for each text: the direction of the sum of its tokens' vectors."""
    feed = tokenize(texts)
    (tokens,) = session.run(["last_hidden_state"], feed)
    sums = (tokens * feed["attention_mask"][..., None]).sum(axis=1)
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank sentences by how close they are in meaning to a query.")
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    session = onnx_gpu.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    vectors = embed(session, [arguments.query, *arguments.sentences])
    similarities = vectors[1:] @ vectors[0]

    print(f"\n{arguments.query}\n")
    for position in np.argsort(-similarities):
        print(f"  {similarities[position]:5.2f}  {arguments.sentences[position]}")
    print(f"\nRan on {session.get_providers()[0]}.")
    for provider, reason in session.explain()["unavailable_providers"].items():
        print(f"{provider} is not available: {reason}.")


if __name__ == "__main__":
    main()
