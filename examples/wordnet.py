"""The definitions of WordNet 3.0, from Debian's wordnet-base or the folder in WNSEARCHDIR.

WordNet 3.0 Copyright 2006 by Princeton University. Its licence is at the top of each data file.
"""

import os
import sys
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet"))
# The numbers of some of WordNet's lexicographer files.
TOPICS = {"animal": "05", "artifact": "06", "food": "13", "plant": "20"}


class Entry(NamedTuple):
    word: str
    definition: str
    usages: list[str]


def parse(line: str) -> Entry:
    fields, gloss = line.split(" | ", 1)
    definition, *usages = gloss.strip().split('; "')
    word = fields.split()[4].replace("_", " ")
    return Entry(word, definition, [usage.split('"')[0] for usage in usages])


def entries(topic: str = "all") -> list[Entry]:
    if not (FOLDER / "data.noun").exists():
        sys.exit(f"WordNet is not in {FOLDER}. Install wordnet-base, or set WNSEARCHDIR.")
    return [
        parse(line)
        for part in ("noun", "verb", "adj", "adv")
        for line in (FOLDER / f"data.{part}").read_text().splitlines()
        if not line.startswith(" ") and (topic == "all" or line.split(" ", 2)[1] == TOPICS[topic])
    ]
