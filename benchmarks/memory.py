"""The memory that one new token costs under LoRA, in `extend` and in a step of TRL's `SFTTrainer`.

Each figure is the highest that torch's allocations rise during that work, in units of the embedding matrix.
"""

import argparse
import tempfile
from collections.abc import Callable
from itertools import accumulate

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from vocab_extender import VocabExtender, extend


def peak_of(work: Callable[[], object]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def measure(tokens: list[str], dtype: torch.dtype, tied: bool, folder: str) -> tuple[float, float]:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=tied, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model = get_peft_model(LlamaForCausalLM.from_pretrained(folder, dtype=dtype), LoraConfig(task_type="CAUSAL_LM"))
    matrix, data = model.get_input_embeddings().weight.nbytes, Dataset.from_dict({"text": ["A zorbix is here."] * 2})
    extending = peak_of(lambda: extend(data, tokenizer, model, tokens=tokens))
    args = SFTConfig(folder, max_steps=1, bf16=False, use_cpu=True, save_strategy="no", report_to=[])
    trainer = SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[VocabExtender()])
    return extending / matrix, peak_of(trainer.train) / matrix


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = ["| Model | `extend` | A step | A step with no new token |", "| --- | --- | --- | --- |"]
    for dtype, tied in (torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False):
        with tempfile.TemporaryDirectory() as folder:
            figures = *measure(["zorbix"], dtype, tied, folder), measure([], dtype, tied, folder)[1]
        lines.append(f"| {dtype}, {'tied' if tied else 'untied'} | {' | '.join(f'{x:.1f}' for x in figures)} |")
    print("\n".join(lines))
