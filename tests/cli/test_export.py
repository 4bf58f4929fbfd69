"""`export`. The round trips need llama.cpp's programs on the path, and LLAMA_CPP set to its source folder."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import BERT, CLEAN, LOSSY, MBERT, MINILM, SMOL, ids, load, make_model, make_tokenizer
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import import_protobuf

from vocab_extender import extend, trim

SOURCE = Path(os.environ.get("LLAMA_CPP", "missing")).resolve()
CONVERT = f"--format gguf --converter {SOURCE / 'convert_hf_to_gguf.py'}"
TEXTS = ["我哋今日去邊度食嘢？", "佢哋想去睇演唱會 🚀", "我想在apple工作1314151天～", "今日  唔該晒你哋"]
with_llama_cpp = pytest.mark.skipif(
    not (SOURCE.is_dir() and shutil.which("llama-tokenize")), reason="needs llama-tokenize on the path, and LLAMA_CPP"
)


def adapter(tokenizer, base, texts, lora=(), **options):
    """Saved in `adapter`, with every trained number moved."""
    base.save_pretrained("base")
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"]} | dict(lora))
    model = get_peft_model(type(base).from_pretrained("base"), config)
    extend(texts, tokenizer, model, **options)
    return train_and_save(model, tokenizer)


def train_and_save(model, tokenizer):
    torch.manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += torch.randn_like(parameter) / 10
    for part in model, tokenizer:
        part.save_pretrained("adapter")
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["untied", "tied", "spare", "padded", "whole", "whole and padded", "classes"])
def test_a_merged_adapter_gives_the_same_outputs_and_keeps_its_record(run, case):
    tokenizer = make_tokenizer("bpe")
    base = make_model(tokenizer, tied=case == "tied", spare=30 * (case == "spare"))
    lora = {"modules_to_save": ["embed_tokens", "lm_head"]} if "whole" in case else {}
    if case == "classes":
        base.config.num_labels, lora = 3, {"task_type": "SEQ_CLS"}
        base = transformers.LlamaForSequenceClassification(base.config)
    model = adapter(tokenizer, base, LOSSY, lora, pad_to_multiple_of=64 if "padded" in case else None)
    assert run("export adapter --format merged --output out")[0] == 0 and not list(Path("out").glob("adapter*"))
    merged, loaded = type(base).from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    batch, size = loaded(" ".join(LOSSY), return_tensors="pt").input_ids, len(tokenizer)
    torch.testing.assert_close(merged(batch).logits[..., :size], model(batch).logits[..., :size])
    rows = merged.get_input_embeddings().weight.clone()
    assert not extend(LOSSY, loaded, merged).new_tokens and torch.equal(merged.get_input_embeddings().weight, rows)
    assert merged.config.vocab_extender["tokens"] == size - len(make_tokenizer("bpe"))


def small(kind, tokenizer):
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1, **sizes))
    if kind == "t5":
        config = transformers.T5Config(d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    if kind == "bart":
        config = transformers.BartConfig(d_model=16, encoder_layers=1, decoder_layers=1, **sizes)
        return transformers.BartForConditionalGeneration(config)
    return make_model(tokenizer, tied=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "target", "whole"),
    [
        ("llama", ["q_proj"], ["embed_tokens", "lm_head"]),
        ("llama", ["q_proj"], ["embed_tokens"]),
        ("llama", ["q_proj", "lm_head"], None),
        ("gpt2", ["c_attn"], ["wte", "lm_head"]),
        ("t5", ["q"], ["lm_head"]),
        ("bart", ["q_proj"], ["lm_head"]),
    ],
)
def test_a_tied_head_that_was_trained_apart_is_kept_and_the_config_says_so(run, kind, target, whole):
    """As in the recipes: extend first, and then train the matrices under the adapter."""
    base = small(kind, make_tokenizer("bpe"))
    (base.transformer if kind == "gpt2" else base).save_pretrained("tok")  # GPT-2 is published without the prefix.
    assert run("extend data.txt --model tok --output base")[0] == 0
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM"
    config, tokenizer = LoraConfig(task_type=task, target_modules=target, modules_to_save=whole), load("base")
    model = train_and_save(get_peft_model(type(base).from_pretrained("base"), config), tokenizer)
    assert run("export adapter --format merged --output out")[0] == 0
    assert json.loads(Path("out/config.json").read_bytes())["tie_word_embeddings"] is False
    batch = torch.tensor([ids(tokenizer, LOSSY[0])])
    merged, inputs = type(base).from_pretrained("out"), {"input_ids": batch, "labels": batch}
    torch.testing.assert_close(merged(**inputs).logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.heavy
def test_what_the_adapter_leaves_alone_keeps_its_bits_unless_dtype_is_given(run):
    tokenizer = make_tokenizer("bpe")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(tokenizer), **sizes)
    transformers.BertForPreTraining(config).half().save_pretrained("base")
    base = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=3, dtype="float32")
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
    extend(LOSSY, tokenizer, model)
    train_and_save(model, tokenizer)
    assert run("export adapter --format merged --output out")[0] == 0
    old, new = load_file("base/model.safetensors"), load_file("out/model.safetensors")
    assert new.keys() == old.keys() | {"classifier.weight", "classifier.bias"}
    changed = {
        key.split(".")[-2] for key in old if new[key].dtype != old[key].dtype or not torch.equal(new[key], old[key])
    }
    assert changed == {"query", "word_embeddings", "predictions"} and len(new["cls.predictions.bias"]) == len(tokenizer)
    merged, batch = (
        transformers.AutoModelForSequenceClassification.from_pretrained("out"),
        torch.tensor([ids(tokenizer, LOSSY[0])]),
    )
    torch.testing.assert_close(merged(batch).logits, model(batch).logits)
    assert run("export adapter --format merged --output out --dtype bfloat16 --overwrite")[0] == 0
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_experts_is_written_under_the_sources_names(run):
    tokenizer = make_tokenizer("bpe")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.MixtralConfig(vocab_size=len(tokenizer), num_key_value_heads=1, num_local_experts=2, **sizes)
    lora = {"target_parameters": ["experts.gate_up_proj"]}
    model = adapter(tokenizer, transformers.MixtralForCausalLM(config), LOSSY, lora)
    assert run("export adapter --format merged --output out")[0] == 0
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    batch = torch.tensor([ids(tokenizer, LOSSY[0])])
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out")(batch).logits, model(batch).logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_an_adapter_on_a_quantized_base_merges_into_that_or_into_another(run, bits):
    pytest.importorskip("bitsandbytes")
    tokenizer = make_tokenizer("bpe")
    tiny(tokenizer, width=64).save_pretrained("plain")  # The size of a block that is quantized together.
    settings = transformers.BitsAndBytesConfig(
        **{bits: True}, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    AutoModelForCausalLM.from_pretrained("plain", quantization_config=settings).save_pretrained("base")
    assert run("extend data.txt --model base --tokenizer tok --output extended")[0] == 0
    assert load_file("extended/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    model = train_and_save(get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config), tokenizer)
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("plain"), "adapter")
    batch = torch.tensor([ids(tokenizer, CLEAN[0])])
    for flag, expected in ("", model), ("--base plain", plain):
        code, _, errors = run(f"export adapter --format merged --output out --overwrite {flag}")
        assert code == 0, errors
        assert load_file("out/model.safetensors").keys() == load_file("plain/model.safetensors").keys()
        assert "quantization_config" not in Path("out/config.json").read_text()
        logits = AutoModelForCausalLM.from_pretrained("out")(batch).logits
        torch.testing.assert_close(logits, expected(batch).logits, atol=1e-5 if flag else 5e-3, rtol=0)


@pytest.mark.slow
def test_the_converter_gets_the_weights_where_no_link_can_be_made(run, monkeypatch):
    def refuse(*_, **__):
        raise OSError("A required privilege is not held")

    make_model(make_tokenizer("bpe")).save_pretrained("tok")
    Path("copies.py").write_text("import shutil, sys; shutil.copy(sys.argv[1] + '/model.safetensors', sys.argv[3])")
    for name in "symlink", "link":
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setenv("PATH", "")
    assert run("export tok --format gguf --converter copies.py --output out.gguf")[0] == 0
    assert Path("out.gguf").read_bytes() == Path("tok/model.safetensors").read_bytes()


@pytest.mark.filterwarnings("ignore")
def test_a_merged_adapter_stops_and_pads_as_its_tokenizer_says(run):
    tokenizer = make_tokenizer("bpe")
    base = make_model(tokenizer)
    base.config.pad_token_id, base.generation_config.eos_token_id = None, 2
    adapter(tokenizer, base, LOSSY, special_tokens="<end>")
    tokenizer.eos_token = "<end>"
    tokenizer.save_pretrained("adapter")
    assert run("export adapter --format merged --output out --pad-to-multiple-of 128")[0] == 0
    merged = AutoModelForCausalLM.from_pretrained("out")
    assert merged.generation_config.eos_token_id == [tokenizer.eos_token_id, 2] and merged.config.vocab_size % 128 == 0
    assert merged.config.pad_token_id == tokenizer.pad_token_id


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("tok --format merged", "holds no adapter"),
        ("none --format merged", "no folder none"),
        ("adapter --format onnx", "merged or gguf"),
        ("adapter --format gguf", "no converter"),
        ("adapter --format gguf --converter none.py", "no converter none.py"),
        ("tok --format gguf --converter fails.py", "no model or adapter"),
        ("phrase --format gguf --converter fails.py", "inside longer words"),
        ("marks --format gguf --converter fails.py", "Extend with --no-keep-marks"),
        ("bytes --format gguf --converter fails.py", "without --byte-fallback"),
        pytest.param("adapter --format gguf --converter fails.py", "failed: KeyError: 'mine'", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_exported_gives_one_line_and_no_file(run, command, says):
    tokenizer = make_tokenizer("bpe")
    adapter(tokenizer, make_model(tokenizer), LOSSY)
    kinds = {"marks": {"keep_marks": True}, "phrase": {"tokens": "lazy dog"}, "bytes": {"byte_fallback": True}}
    for name, options in kinds.items():
        other = make_tokenizer("unigram" if name == "bytes" else "bytes")
        extend(["किताब"], other, model := make_model(other), **options)
        for part in other, model:
            part.save_pretrained(name)
    Path("fails.py").write_text("import sys; open(sys.argv[3], 'w').write('half'); raise KeyError('mine')")
    before = set(Path().iterdir())
    code, _, errors = run(f"export {command} --output out")
    assert code == 2 and says in errors.splitlines()[-1] and set(Path().iterdir()) == before


def published(name):
    """A vocabulary that llama.cpp ships for its own tests."""
    sys.path.insert(0, str(SOURCE / "gguf-py"))
    from gguf import GGUFReader
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    fields = GGUFReader(SOURCE / f"models/ggml-vocab-{name}.gguf").fields
    tokens, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    if name == "llama-spm":
        model = import_protobuf().ModelProto()
        for token, score, kind in zip(tokens, fields["tokenizer.ggml.scores"].contents(), kinds, strict=True):
            model.pieces.add(piece=token, score=score, type=kind)
        model.trainer_spec.model_type, model.trainer_spec.byte_fallback = 2, True
        model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
        Path("spm").mkdir()
        Path("spm/tokenizer.model").write_bytes(model.SerializeToString())
        return transformers.LlamaTokenizer.from_pretrained("spm")
    vocab = {token: index for index, token in enumerate(tokens) if not token.startswith("[PAD")}
    merges = [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"].contents()]
    if name == "qwen2":
        return transformers.Qwen2Tokenizer(vocab=vocab, merges=merges)
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    ends = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=True, **ends)


def llama_ids(file, text):
    Path("prompt.txt").write_bytes(text.encode())
    command = ["llama-tokenize", "-m", file, "-f", "prompt.txt", "--ids", "--no-bos", "--no-escape", "--log-disable"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def tiny(tokenizer, kind="Llama", width=32):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(tokenizer), num_key_value_heads=1, **sizes)
    return AutoModelForCausalLM.from_config(config)


@with_llama_cpp
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:compress=")
@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "llama-spm", "llama-spm without its file"])
def test_llama_cpp_gives_our_ids(run, name):
    tokenizer = published(name.split()[0])
    model = tiny(tokenizer, "Qwen2" if name == "qwen2" else "Llama")
    extend(TEXTS * 3, tokenizer, model, compress=60, special_tokens="<my_tag>", pad_to_multiple_of=64, init="mean")
    for part in model, tokenizer:
        part.save_pretrained("model")
    if "without" in name:
        Path("model/tokenizer.model").unlink()
    code, _, errors = run(f"export model {CONVERT} --output model.gguf")
    assert code == 0 and "gives the same ids" in errors, errors
    text = "\n".join([*TEXTS, *CLEAN])
    assert llama_ids("model.gguf", text) == ids(tokenizer, text)


@with_llama_cpp
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "qwen2", "gpt-2"])
def test_llama_cpp_gives_the_ids_of_a_model_that_was_trimmed_and_extended(run, name):
    if name in ("llama-spm", "qwen2") and transformers.__version__ < "5":
        pytest.skip("Those classes are built from other files there")
    tokenizer = published(name)
    model = tiny(tokenizer, "Qwen2" if name == "qwen2" else "Llama")
    trim(CLEAN * 2, tokenizer, model)
    extend(TEXTS * 3, tokenizer, model, compress=60, init="mean")
    for part in model, tokenizer:
        part.save_pretrained("model")
    code, _, errors = run(f"export model {CONVERT} --output model.gguf")
    assert code == 0, errors
    text = "\n".join([*TEXTS, *CLEAN, "Unseen words, 12345 of them."])
    assert llama_ids("model.gguf", text) == ids(tokenizer, text)


def extended_bert(name, texts):
    """Saved in `model`."""
    tokenizer = load(name)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
    assert extend(texts, tokenizer, model).after.causes == {}
    for part in model, tokenizer:
        part.save_pretrained("model")
    return tokenizer


def reads_berts_flags():
    """Since June 2026, the name of that setting is in the program or its library."""
    program = Path(shutil.which("llama-tokenize")).resolve()
    files = [program, *program.parent.glob("*llama.*"), *program.parent.parent.glob("lib/libllama.*")]
    return any(b"normalizer.strip_accents" in file.read_bytes() for file in files)


VIETNAMESE = ["Bán nhà ở Hà Nội", "bàn nhà", "Tiếng Việt có dấu"]
CANNOT_BE_STRIPPED = [(MINILM, VIETNAMESE), (MINILM, ["कुल कल", "किताब हिंदी"]), (MBERT, TEXTS)]


@with_llama_cpp
@pytest.mark.downloads
def test_a_bert_that_cuts_long_phrases_can_be_served(run):
    extended_bert(BERT, ["กขค" * 50])
    code, _, errors = run(f"export model {CONVERT} --output model.gguf")
    assert code == 0 and "gives the same ids" in errors, errors


@with_llama_cpp
@pytest.mark.downloads
@pytest.mark.parametrize(("name", "texts"), CANNOT_BE_STRIPPED, ids=["Vietnamese", "Hindi", "cased"])
def test_llama_cpp_keeps_marks_and_capitals_or_is_called_too_old(run, name, texts):
    tokenizer, text = extended_bert(name, texts), "\n".join([*texts, *CLEAN[:3]])
    code, _, errors = run(f"export model {CONVERT} --output model.gguf")
    if reads_berts_flags() or "कुल" in text:  # An old one strips only marks that are part of a letter.
        assert code == 0 and "June 2026" in errors, errors
        assert llama_ids("model.gguf", text) == ids(tokenizer, text)
    else:
        assert code == 2 and "llama-tokenize on the path is too old" in errors and not Path("model.gguf").exists()
        assert ("--no-keep-marks" in errors) == (name == MINILM)


@pytest.mark.downloads
def test_a_converter_that_does_not_write_berts_flags_is_called_too_old(run):
    extended_bert(MINILM, VIETNAMESE)
    Path("old.py").write_text("import sys; open(sys.argv[3], 'w').write('GGUF')")
    code, _, errors = run("export model --format gguf --converter old.py --output model.gguf")
    assert code == 2 and "converter is too old" in errors and not Path("model.gguf").exists()


@with_llama_cpp
@pytest.mark.downloads
def test_the_gguf_file_gives_our_sentence_vectors_after_kept_marks(run):
    if not (reads_berts_flags() and shutil.which("llama-embedding")):
        pytest.skip("needs a llama.cpp from June 2026 or later")
    Path("vi.txt").write_text("\n".join(VIETNAMESE), encoding="utf-8")
    assert run(f"extend vi.txt --model {MINILM} --output model")[0] == 0
    code, _, errors = run(f"export model {CONVERT} --output model.gguf")
    assert code == 0, errors
    command = ["llama-embedding", "-m", "model.gguf", "-f", "vi.txt", "--embd-output-format", "array"]
    theirs = torch.tensor(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    tokenizer, model = load("model"), transformers.AutoModel.from_pretrained("model")
    ours = torch.cat([model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in VIETNAMESE])
    assert tokenizer.tokenize("bán") == ["bán"] and torch.cosine_similarity(ours, theirs).min() > 0.999


@with_llama_cpp
@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore")
def test_what_the_converter_decides_by_the_vocabularys_size_is_as_for_the_base_model(run):
    sys.path.insert(0, str(SOURCE / "gguf-py"))
    from gguf import GGUFReader

    tokenizer = load(SMOL)
    model = tiny(tokenizer)
    extend(None, tokenizer, model, tokens="zorbix")
    for part in model, tokenizer:
        part.save_pretrained("model")
    assert run(f"export model {CONVERT} --output model.gguf")[0] == 0
    fields = GGUFReader("model.gguf").fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() is False
    assert fields["llama.vocab_size"].contents() == len(tokenizer) > 49152


@with_llama_cpp
@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore")
def test_llama_cpp_writes_what_transformers_writes_and_other_ids_are_an_error(run, monkeypatch):
    tokenizer = load(SMOL)
    model = adapter(tokenizer, tiny(tokenizer), TEXTS * 3, compress=60)
    assert run(f"export adapter {CONVERT} --output model.gguf")[0] == 0
    command = ["llama-completion", "-m", "model.gguf", "-p", TEXTS[0], "-n", "8", "--temp", "0", "-no-cnv", "-c", "64"]
    written = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
    expected = model.generate(**tokenizer(TEXTS[0], return_tensors="pt"), do_sample=False, max_new_tokens=8)
    assert written.decode(errors="replace").strip() == tokenizer.decode(expected[0]).strip()

    # A setting that llama.cpp does not read.
    spec = json.loads(Path("adapter/tokenizer.json").read_bytes())
    spec["model"]["ignore_merges"], spec["model"]["merges"] = True, spec["model"]["merges"][:-5]
    Path("adapter/tokenizer.json").write_text(json.dumps(spec))
    config = json.loads(Path("adapter/tokenizer_config.json").read_bytes())
    Path("adapter/tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    code, _, errors = run(f"export adapter {CONVERT} --output other.gguf")
    assert code == 2 and "gives other ids" in errors and not Path("other.gguf").exists()
    monkeypatch.setenv("PATH", "")
    assert "were not checked" in run(f"export adapter {CONVERT} --output other.gguf")[2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("output", ["base", "final"])
def test_an_export_replaces_no_adapter_and_not_its_base(run, output):
    tokenizer = make_tokenizer("bpe")
    adapter(tokenizer, make_model(tokenizer), LOSSY)
    shutil.copytree("adapter", "final")
    before = {path: path.read_bytes() for path in Path(output).iterdir()}
    code, _, errors = run(f"export adapter --format merged --output {output} --overwrite")
    assert code == 2 and "would be lost" in errors
    assert {path: path.read_bytes() for path in Path(output).iterdir()} == before
