"""A home-trained tokenizer with Python components drops 燙 without a trace. Find out why, and get it back."""

import argparse

import rjieba
from pycantonese.data.ctcpc import SENTS
from tokenizers import Regex, SentencePieceBPETokenizer, decoders, normalizers, pre_tokenizers

from vocab_extender import extend

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=len(SENTS))
args = parser.parse_args()


class Normalizer:
    def normalize(self, text):
        text.nfkc()
        text.filter(lambda character: not character.isdigit())
        text.replace(Regex(r"\s+"), " ")
        text.lowercase()


class Jieba:
    def pre_tokenize(self, text):
        text.split(lambda _, part: [part[start:end] for _, start, end in rjieba.tokenize(str(part))])


class Decoder:
    def decode_chain(self, tokens):
        return tokens


texts = SENTS[:: len(SENTS) // args.rows] + [text for text in SENTS if "燙" in text][:3]
tokenizer = SentencePieceBPETokenizer(unk_token=None)
tokenizer.normalizer = normalizers.Normalizer.custom(Normalizer())
tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Jieba())
tokenizer.decoder = decoders.Decoder.custom(Decoder())
tokenizer.train_from_iterator(texts, vocab_size=60_000, min_frequency=1, show_progress=False)

sentence = "件衫巢，幫我燙吓喇"
print("Before:", tokenizer.decode(tokenizer.encode(sentence).ids))
extension = extend(texts, tokenizer, tokens="巢")  # A character that the corpus may lack is added by name.
print(extension.before)
print(f"燙 was dropped {extension.before.lost_characters['燙']} times.")
print("After:", tokenizer.decode(tokenizer.encode(sentence).ids))
