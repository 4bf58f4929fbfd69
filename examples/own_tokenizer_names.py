"""A home-trained tokenizer turns 陳奕迅 into 陳 <unk> <unk>. Make the name one token, train, save and reload."""

import argparse
import re

import pycantonese
from datasets import Dataset
from pycantonese.data.ctcpc import SENTS
from tokenizers import SentencePieceBPETokenizer, Tokenizer, pre_tokenizers
from transformers import (
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from vocab_extender import VocabExtender

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=len(SENTS))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="outputs/own")
args = parser.parse_args()


class Cantonese:
    def pre_tokenize(self, text):
        text.split(self.words)

    def words(self, _, part):
        words = []
        # pycantonese would join words across a space, and rewrite private-use characters.
        for stretch in re.finditer(r"[^\s\ue000-\uf8ff]+", str(part)):
            start = stretch.start()
            for word in pycantonese.segment(stretch[0]):
                words.append(part[start : start + len(word)])
                start += len(word)
        return words


segmenter = pre_tokenizers.PreTokenizer.custom(Cantonese())
texts = sorted({*SENTS[:: len(SENTS) // args.rows], *(text for text in SENTS if "陳奕迅" in text)})
trained = SentencePieceBPETokenizer()
trained.pre_tokenizer = segmenter
trained.train_from_iterator(texts, vocab_size=400_000, min_frequency=100, show_progress=False)

# Wrapping copies the tokenizer, and a Python component cannot be copied. So it comes off, and goes back on.
trained.pre_tokenizer = None
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer.from_str(trained.to_str()), unk_token="<unk>", pad_token="<pad>"
)
tokenizer.backend_tokenizer.pre_tokenizer = segmenter
sentence = "我哋今日去睇陳奕迅演唱會"
print("Before:", *tokenizer.tokenize(sentence))

callback = VocabExtender(min_word_count=2, max_words=None)
trainer = Trainer(
    GPT2LMHeadModel(
        GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    TrainingArguments(args.output, max_steps=args.steps, save_steps=args.steps),
    data_collator=lambda rows: DataCollatorForLanguageModeling(tokenizer, mlm=False)(
        [tokenizer(row["text"]) for row in rows]
    ),
    train_dataset=Dataset.from_dict({"text": texts}),
    processing_class=tokenizer,
    callbacks=[callback],
)
print(*(finding.message for finding in callback.extension.before.findings), sep="\n")
trainer.args.remove_unused_columns = False  # The collator reads the text.
trainer.train()

tokenizer = AutoTokenizer.from_pretrained(f"{args.output}/checkpoint-{args.steps}")
tokenizer.backend_tokenizer.pre_tokenizer = segmenter
print("After:", *tokenizer.tokenize(sentence))
