"""The sentence embedding model all-MiniLM-L6-v2, run by ONNX Runtime.

The model is from the Sentence Transformers project (Apache 2.0 licence), in Xenova's ONNX build.
The first use downloads 90 MB from huggingface.co.
"""

from collections.abc import Sequence

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
MAX_TOKENS = 256
BATCH = 32


class MiniLM:
    def __init__(self, threads: int = 0) -> None:
        """0 threads means one a core."""
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = Truncation(MAX_TOKENS), Padding()
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self.session = onnxruntime.InferenceSession(model, options)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """One unit vector a text."""
        vectors = np.empty((len(texts), WIDTH), np.float32)
        # Texts of like length need little padding.
        order = np.argsort([len(text) for text in texts], kind="stable")
        for start in range(0, len(texts), BATCH):
            batch = order[start : start + BATCH]
            vectors[batch] = self._sum_of_tokens([texts[position] for position in batch])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _sum_of_tokens(self, texts: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch(texts)
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.session.run(None, inputs)[0]
        return (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
