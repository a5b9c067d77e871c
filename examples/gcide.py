"""The paragraphs of GCIDE, from Debian's dict-gcide.

The GNU Collaborative International Dictionary of English derives from Webster's of 1913, and is
under the GNU General Public License.
"""

import gzip
import re
import sys
from pathlib import Path

FILE = Path("/usr/share/dictd/gcide.dict.dz")
# Pronunciations, sources and etymologies, the numbers of senses, and the braces round references.
MARKUP = re.compile(r"\\[^\\]*\\|\[[^]]*\]|^\s*\d+\.|[{}]")
LEAST_WORDS = 3


def paragraphs() -> list[str]:
    if not FILE.exists():
        sys.exit(f"There is no {FILE}. Install dict-gcide.")
    text = gzip.decompress(FILE.read_bytes()).decode("latin-1")
    word_lists = (MARKUP.sub("", paragraph).split() for paragraph in text.split("\n\n"))
    return [" ".join(words) for words in word_lists if len(words) >= LEAST_WORDS]
