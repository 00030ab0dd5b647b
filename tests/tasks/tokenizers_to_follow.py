"""Small checkpoints whose tokenizers differ from BERT's, each in its own way."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = (
    "es Es ist schon schön Schon 北 京 北京 कुल कल fine ﬁne covid ##19 @@19 19 - , [ ] < > mask e1"
)
TEXTS = [
    "Es ist schön, Schön",
    "北京 कुल ﬁne",
    "COVID19 covid19 es-ist",
    "es [MASK] <e1> <mask> ist",
]

# The files beside a vocab.txt.
CONFIGS = {
    "usual": {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}},
    "accents": {"tokenizer_config.json": {"do_lower_case": True, "strip_accents": False}},
    "cased": {"tokenizer_config.json": {"do_lower_case": False}},
    "cased-stripped": {"tokenizer_config.json": {"do_lower_case": False, "strip_accents": True}},
    "chinese": {"tokenizer_config.json": {"tokenize_chinese_chars": False}},
    "split-special": {"tokenizer_config.json": {"split_special_tokens": True}},
    "added": {
        "tokenizer_config.json": {},
        "added_tokens.json": {"covid19": 30, "<e1>": 31},
        "special_tokens_map.json": {"additional_special_tokens": ["<e1>"]},
    },
    "decoder": {
        "tokenizer_config.json": {
            "mask_token": "<mask>",
            "added_tokens_decoder": {
                "30": {"content": "<mask>", "special": True, "normalized": False},
                "31": {"content": "COVID19", "special": False, "normalized": False},
            },
        }
    },
}


def saved_tokenizer(normalizer, pre_tokenizer=None, special=SPECIAL, added=(), **options):
    ids = {token: index for index, token in enumerate([*special, *WORDS.split()])}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=special[1], **options))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((special[3], 3), (special[2], 2))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(list(added))
    return tokenizer


SAVED = {
    "json-usual": saved_tokenizer(normalizers.BertNormalizer()),
    "json-flags": saved_tokenizer(normalizers.BertNormalizer(True, False, False, False)),
    "json-steps": saved_tokenizer(
        normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]),
        pre_tokenizers.WhitespaceSplit(),
        continuing_subword_prefix="@@",
    ),
    "json-bare": saved_tokenizer(normalizers.Sequence([]), max_input_chars_per_word=4),
    "json-names": saved_tokenizer(
        normalizers.BertNormalizer(),
        special=["<pad>", "<unk>", "<s>", "</s>", "<mask>"],
        added=["covid19", AddedToken("<e1>", normalized=False)],
    ),
}


def write_checkpoint(name):
    (folder := Path(name)).mkdir()
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32}
    files = {"config.json": {"model_type": "bert", **sizes}, **CONFIGS.get(name, {})}
    if name in SAVED:
        SAVED[name].save(str(folder / "tokenizer.json"))
        roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
        names = {role: SAVED[name].id_to_token(index) for index, role in enumerate(roles)}
        files["tokenizer_config.json"] = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    else:
        (folder / "vocab.txt").write_text("\n".join([*SPECIAL, *WORDS.split()]), "utf-8")
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    table = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
    save_file({"bert.embeddings.word_embeddings.weight": table}, folder / "model.safetensors")
    return folder.absolute()


def write_pairs(texts=TEXTS):
    Path("pairs.tsv").write_text("".join(f"1\t1\t2\t{x}\t{x}\n" for x in texts), "utf-8")
    return "task=mrpc", "task.train_files=pairs.tsv", "task.sequence_length=64"


def ids_of(data):
    examples = (data.main.examples[index] for index in range(len(data.main)))
    return [example["tokens"][: example["length"]].tolist() for example in examples]
