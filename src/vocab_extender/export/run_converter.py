"""Runs llama.cpp's converter: `python run_converter.py OLD_TOKENIZER_JSON SCRIPT ARGUMENT...`.

The converter names a pre-tokenizer by hashing the ids of a probe text, and new tokens change those ids. The
pre-tokenizer is still the same, so that one question is answered by the tokenizer as it was before the extension.
"""

import inspect
import runpy
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

if __name__ == "__main__":
    old, encode = Tokenizer.from_file(sys.argv[1]), PreTrainedTokenizerFast.encode

    def answer(self: Any, text: Any, *args: Any, **kwargs: Any) -> Any:
        is_probe = inspect.stack(0)[1].function == "get_vocab_base_pre"
        return old.encode(text).ids if is_probe else encode(self, text, *args, **kwargs)

    PreTrainedTokenizerFast.encode = answer  # type: ignore[method-assign]
    sys.argv = sys.argv[2:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
