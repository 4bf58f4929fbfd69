"""The time and the GPU memory of a fit, on a random model of SmolLM2-135M's size. Nothing is downloaded."""

import argparse
import random
import time
import warnings

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from vocab_extender import extend


def pair(layers: int) -> tuple[PreTrainedTokenizerFast, LlamaForCausalLM]:
    symbols = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{index}>" for index in range(48_895))]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=len(symbols), num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), LlamaForCausalLM(config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    args, generator = parser.parse_args(), random.Random(0)
    warnings.simplefilter("ignore")
    words = ["".join(generator.choices("abcdefghijklmnop", k=6)) for _ in range(300)]
    texts = [" ".join(generator.choices(words, k=30)) for _ in range(2000)]
    for dtype in torch.float32, torch.bfloat16:
        tokenizer, model = pair(args.layers)
        weights, start = model.to(dtype).get_memory_footprint(), time.perf_counter()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        extension = extend(texts, tokenizer, model, compress=300)
        peak = torch.cuda.max_memory_allocated() / weights if torch.cuda.is_available() else 0
        print(
            f"{dtype}: {time.perf_counter() - start:.0f} s, GPU memory {peak:.1f} times its weights. {extension.start}"
        )
