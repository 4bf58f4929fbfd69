"""Shrink a multilingual sentence encoder to one language. It gives the same vectors for the text that it was shown."""

import tempfile

import numpy as np
from pycantonese.data.ctcpc import SENTS
from sentence_transformers import SentenceTransformer

from vocab_extender import trim

texts = list(SENTS[:20_000])
model = SentenceTransformer("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
before = model.encode(texts[:20])

trim(texts, model.tokenizer, model)

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    after = SentenceTransformer(folder).encode(texts[:20])
print(f"The vectors are the same: {np.allclose(before, after, atol=1e-5)}")
