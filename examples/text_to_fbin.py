"""Embeds each distinct passage of a dictionary, as rows or queries for `make bench`."""

import argparse
from pathlib import Path

import numpy as np

import gcide
import wordnet
from minilm import WIDTH, MiniLM

CHUNK = 8192


def glosses() -> list[str]:
    return [text for entry in wordnet.entries() for text in (entry.definition, *entry.usages)]


def questions() -> list[str]:
    return [f"What does {entry.word} mean?" for entry in wordnet.entries()]


SOURCES = {"wordnet": glosses, "gcide": gcide.paragraphs, "questions": questions}


def shuffle(texts: list[str]) -> list[str]:
    """So that the last ones, which the benchmark holds out, are like the rest."""
    # The model ignores case.
    distinct = sorted({text.strip().lower() for text in texts} - {""})
    return [distinct[position] for position in np.random.default_rng(0).permutation(len(distinct))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=list(SOURCES), help="questions are about words")
    parser.add_argument("target", type=Path, help="the .fbin file to write")
    parser.add_argument("--rows", type=int, help="embed only so many")
    parser.add_argument("--threads", type=int, default=0, help="(one a core)")
    options = parser.parse_args()
    texts = shuffle(SOURCES[options.source]())[: options.rows]
    model = MiniLM(options.threads)

    unfinished = options.target.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        np.array([len(texts), WIDTH], "<u4").tofile(file)
        for start in range(0, len(texts), CHUNK):
            print(f"Embedded {start:,} of {len(texts):,} passages", flush=True)
            model.embed(texts[start : start + CHUNK]).astype("<f4").tofile(file)
    unfinished.rename(options.target)


if __name__ == "__main__":
    main()
