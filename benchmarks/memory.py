"""The memory and time that new tokens cost in a LoRA step of TRL's `SFTTrainer`, beside PEFT's own trainable rows.

Memory is the highest that torch's allocations rise, in units of the embedding matrix. Nothing is downloaded.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import accumulate

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import SFTConfig, SFTTrainer

from vocab_extender import VocabExtender, extend

OLD_TOKENS = 49_152
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def peak_of(work: Callable[[], object]) -> int:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def save_extended(folder: str, num_rows: int, tied: bool, width: int) -> None:
    pieces = ["<unk>", "</s>", "v", *(f"##{digit}" for digit in range(10))]
    pieces += [f"w{index}" for index in range(OLD_TOKENS - len(pieces))]
    backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", pad_token="</s>")
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=OLD_TOKENS, tie_word_embeddings=tied, **sizes))
    extend(None, tokenizer, model, tokens=[f"v{index}" for index in range(num_rows)])
    for part in tokenizer, model:
        part.save_pretrained(folder)


def step(folder: str, dtype: torch.dtype, length: int, *, ours: bool) -> tuple[float, float]:
    """The memory and the seconds of a second step, when the optimizer has its state."""
    tokenizer, base = AutoTokenizer.from_pretrained(folder), LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    new, matrix = list(range(OLD_TOKENS, len(tokenizer))), base.get_input_embeddings().weight.nbytes
    rows = dict.fromkeys(["embed_tokens"] if base.config.tie_word_embeddings else ["embed_tokens", "lm_head"], new)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=None if ours else rows))
    if not ours:
        base.lm_head.bias = None  # TRL reads it, and PEFT's wrapper has none.
    data = Dataset.from_dict({"text": [" ".join(["v0", *(f"w{index}" for index in range(length - 2))])]})
    settings = {"bf16": False, "max_length": None, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = SFTConfig(folder, max_steps=1, use_cpu=DEVICE == "cpu", **settings)
    callbacks = [VocabExtender()] if ours else []
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=callbacks)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    batch = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, args.device)

    def work() -> None:
        trainer.training_step(trainer.model, dict(batch[0][0]), batch[1]).item()
        trainer.model.zero_grad()

    trainer.current_gradient_accumulation_steps = 1
    memory, start = peak_of(work), time.perf_counter()
    work()
    return memory / matrix, time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--length", type=int, default=32, help="The tokens in a step.")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 30_000])
    options = parser.parse_args()
    disable_progress_bars()
    warnings.simplefilter("ignore")
    lines = ["| New rows | Model | Memory | With stock PEFT | Time, against stock PEFT |", "| --- " * 5 + "|"]
    for num_rows, tied in ((num_rows, tied) for num_rows in options.rows for tied in (True, False)):
        with tempfile.TemporaryDirectory() as folder:
            save_extended(folder, num_rows, tied, options.width)
            for dtype in (torch.float32, torch.bfloat16) if tied else (torch.bfloat16,):
                (memory, seconds), stock = (step(folder, dtype, options.length, ours=ours) for ours in (True, False))
                model = f"{'Tied' if tied else 'Untied'}, {str(dtype).removeprefix('torch.')}"
                lines.append(f"| {num_rows:,} | {model} | {memory:.2f} | {stock[0]:.2f} | {seconds / stock[1]:.1f} |")
    print("\n".join(lines))
