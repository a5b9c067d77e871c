"""Embeds each distinct definition and usage in WordNet, as a workload for `make bench`."""

import argparse
from pathlib import Path

import numpy as np

import wordnet
from minilm import WIDTH, MiniLM

CHUNK = 8192


def passages() -> list[str]:
    """Shuffled, so that the last ones, which the benchmark holds out, are like the rest."""
    entries = wordnet.entries()
    texts = [text for entry in entries for text in (entry.definition, *entry.usages)]
    # The model ignores case.
    distinct = sorted({text.strip().lower() for text in texts} - {""})
    return [distinct[position] for position in np.random.default_rng(0).permutation(len(distinct))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="the .fbin file to write")
    parser.add_argument("--rows", type=int, help="embed only so many")
    parser.add_argument("--threads", type=int, default=0, help="(one a core)")
    options = parser.parse_args()
    texts, model = passages()[: options.rows], MiniLM(options.threads)

    unfinished = options.target.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        np.array([len(texts), WIDTH], "<u4").tofile(file)
        for start in range(0, len(texts), CHUNK):
            print(f"Embedded {start:,} of {len(texts):,} passages", flush=True)
            model.embed(texts[start : start + CHUNK]).astype("<f4").tofile(file)
    unfinished.rename(options.target)


if __name__ == "__main__":
    main()
