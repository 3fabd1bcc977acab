"""Sentence embeddings for texts of mixed lengths, with sentence-transformers."""

import argparse
import random
import time

from sentence_transformers import SentenceTransformer

import torch2xla

SENTENCES = [
    "The ferry leaves at nine.",
    "Bread rises faster in a warm kitchen.",
    "A compiler turns one program into another that means the same.",
    "Nobody had watered the tomatoes since Tuesday, and it showed.",
    "The orchestra tuned while the hall slowly filled.",
    "Interest rates fell.",
]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="run in plain PyTorch")
    parser.add_argument("--texts", type=int, default=2048)
    args = parser.parse_args(argv)
    start = time.perf_counter()

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    if not args.eager:
        model = torch2xla.wrap(model)

    choose = random.Random(0)
    texts = [" ".join(choose.choices(SENTENCES, k=choose.randint(1, 4))) for _ in range(args.texts)]
    embeddings = model.encode(texts, batch_size=32, convert_to_tensor=True)

    nearest = model.similarity(embeddings[:1], embeddings[1:]).argmax() + 1
    print(f"Nearest to {texts[0]!r}:\n  {texts[nearest]!r}")
    print(f"Total time: {time.perf_counter() - start:.1f} s")
    return embeddings


if __name__ == "__main__":
    main()
