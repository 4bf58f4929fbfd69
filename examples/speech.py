"""Fine-tunes Whisper for a language that it cuts badly, with 500 tokens that shorten its transcripts.

    python examples/speech.py hindi.jsonl

Each line of the file has a `text`. The speech comes from espeak-ng, so that no recordings are needed: put yours in
place of `spoken`.
"""

import argparse
import subprocess
import tempfile
import wave

import numpy as np
import torch
from datasets import load_dataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor

from vocab_extender import VocabExtender

RATE = 16_000


def spoken(text, language):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", language, "-w", file.name, "--stdin"], input=text.encode(), check=True)
        with wave.open(file.name) as sound:
            samples, rate = np.frombuffer(sound.readframes(sound.getnframes()), np.int16), sound.getframerate()
    return np.interp(np.arange(0, len(samples), rate / RATE), np.arange(len(samples)), samples / 2**15)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="hi")
    parser.add_argument("--clips", type=int, default=8, help="How many of the shortest texts to train on.")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--output", default="outputs/whisper")
    args = parser.parse_args()
    processor = WhisperProcessor.from_pretrained(args.model, language=args.language, task="transcribe")
    tokenizer, model = processor.tokenizer, WhisperForConditionalGeneration.from_pretrained(args.model)
    model.freeze_encoder()
    texts = load_dataset("json", data_files=args.data, split="train").select_columns("text")
    clips = texts.select(np.argsort(list(map(len, texts["text"])))[: args.clips].repeat(2))

    def prepare(example, index):
        """Every second example has timestamps, so that the model keeps writing them."""
        audio, has_times = spoken(example["text"], args.language), index % 2 == 1
        text = (
            f"<|0.00|> {example['text']}<|{len(audio) // (RATE // 50) / 50:.2f}|>"
            if has_times
            else f" {example['text']}"
        )
        tokenizer.set_prefix_tokens(predict_timestamps=has_times)
        features = processor.feature_extractor(audio, sampling_rate=RATE).input_features[0]
        return {"input_features": features, "labels": tokenizer(text).input_ids}

    def collate(examples):
        labels = [torch.tensor(example["labels"][1:]) for example in examples]  # The model adds the first token.
        return {
            "input_features": torch.tensor([example["input_features"] for example in examples]),
            "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100),
        }

    train = clips.map(prepare, with_indices=True, remove_columns="text")
    settings = Seq2SeqTrainingArguments(
        args.output, max_steps=args.steps, per_device_train_batch_size=4, learning_rate=5e-4, save_strategy="no"
    )
    callback = VocabExtender(texts, compress=500)  # It learns from all the text, and makes the labels again.
    trainer = Seq2SeqTrainer(model, settings, collate, train, processing_class=processor, callbacks=[callback])
    trainer.train()
    trainer.save_model(args.output)

    processor = WhisperProcessor.from_pretrained(args.output)
    model = WhisperForConditionalGeneration.from_pretrained(args.output)
    new_ids = {token.id for token in callback.extension.new_tokens}
    features = torch.tensor(train["input_features"][::2])
    for times in False, True:
        written = model.generate(features, language=args.language, return_timestamps=times, max_new_tokens=60).tolist()
        heard = processor.batch_decode(written, skip_special_tokens=True)
        right = sum(a.strip() == b for a, b in zip(heard, clips["text"][::2], strict=True))
        uses = sum(index in new_ids for ids in written for index in ids)
        print(f"With{'' if times else 'out'} timestamps: {right} of {len(heard)} are right, with {uses} new tokens.")
        print(processor.decode(written[0], skip_special_tokens=True, decode_with_timestamps=times))


if __name__ == "__main__":
    main()
