"""Records small graphs of TF-Text's ops with its answers, for tests/ops/tokenizers.

TF-Text needs another TensorFlow than the tests do, so run this in an environment of its own:

    pip install tensorflow-text==2.21.1 sentencepiece
    python scripts/record_text_ops.py [--seed N] [--strings N] [--output FILE]
"""

from __future__ import annotations

import argparse
import io
import json
import lzma
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import sentencepiece
import tensorflow as tf
import tensorflow_text as text
from tensorflow_text.python.ops import trimmer_ops, unicode_script_tokenizer, whitespace_tokenizer

RECORDING = Path(__file__).parent.parent / "tests" / "ops" / "tokenizers" / "recorded.json.xz"

WORDS = [
    "kiln",
    "kilns",
    "unkilned",
    "pot",
    "potter",
    "Glaze",
    "ab",
    "abcd",
    "abcz",
    "é",
    "窯",
    "печь",
    "##",
    "##s",
    "#",
]
PIECES = ["[UNK]", "kiln", "##kiln", "un", "##s", "##ed", "pot", "##ter", "a", "abcd", "##b", "##bc", "##z", "e", "é"]
PIECES += ["##é", "窯", "пе", "##чь", ",", "#", "glaze", "a,b", "##a", "1"]
MARKS = [*" \t\n,.!$1aA_", " ", " ", "  ", "\xa0", "\u3000", "\u1680", "\xad", "\u200b", "\x07", "\0", "—", "。", "カ"]
MARKS += [
    *"ßİΣǄﬁＫ①½™ｶﾞ각ᾳᾼ🔥٣",
    "e\u0301",
    "a\u0307\u0323",
    "\u0301",
    "\u0345",
    "\u1100\u1161\u11a8",
    "[unused1]",
    "o" * 13,
]
MALFORMED = [b"\xff", b"\x80", b"\xe2\x82", b"\xc0\xaf", b"\xed\xa0\x80", b"\xf0\x9f\x94"]


def batch(rng: random.Random, count: int, is_valid: bool) -> list[bytes]:
    parts = [x.encode() for x in WORDS * 2 + MARKS] + ([] if is_valid else MALFORMED)
    return [b"", *(b"".join(rng.choices(parts, k=rng.choice([1, 2, 3, 12]))) for _ in range(count - 1))]


def table() -> object:
    entries = tf.lookup.KeyValueTensorInitializer(PIECES, np.arange(len(PIECES), dtype=np.int64))
    return tf.lookup.StaticVocabularyTable(entries, 1)


def word_pieces(x: tf.Tensor, **options: object) -> object:
    return text.WordpieceTokenizer(table(), token_out_type=tf.string, **options).tokenize_with_offsets(x)


def fast_word_pieces(x: tf.Tensor, vocabulary: list[str] = PIECES, **options: object) -> object:
    tokenizer = text.FastWordpieceTokenizer(vocabulary, token_out_type=tf.string, **options)
    return tokenizer.tokenize_with_offsets(x)


def there_and_back(x: tf.Tensor) -> object:
    tokenizer = text.FastWordpieceTokenizer(PIECES, no_pretokenization=True, support_detokenization=True)
    ids = tf.cast(tokenizer.tokenize(tf.strings.split(x)).merge_dims(1, 2), tf.int32)
    return ids, tokenizer.detokenize(ids), tokenizer.detokenize(ids[:, 1:])


def of_code_points(x: tf.Tensor, op: Callable[..., tuple[tf.Tensor, ...]], **options: object) -> object:
    # The op for white space crashes if it finds no token.
    splits, points = tf.raw_ops.UnicodeDecode(input=tf.concat([["a"], x], 0), input_encoding="UTF-8")
    return tuple(op(points, splits, **options))


def trimmed(x: tf.Tensor) -> object:
    splits, points = zip(*(tf.raw_ops.UnicodeDecode(input=y, input_encoding="UTF-8") for y in (x, x[::-1])))
    segments, ops = ([*points, points[0]], [*splits, splits[0]]), trimmer_ops.gen_trimmer_ops
    return tuple(ops.tf_text_round_robin_trim(11, *segments)), ops.tf_text_round_robin_generate_masks(2, *segments)


def source_offsets(x: tf.Tensor, form: str) -> object:
    normal, offsets = text.normalize_utf8_with_offsets_map(x, form)
    return normal, text.find_source_offsets(
        offsets, tf.ragged.range(-1, tf.cast(tf.strings.length(normal), tf.int64) + 2)
    )


def trained(kind: str, **options: object) -> bytes:
    model, lines = io.BytesIO(), [" ".join(WORDS[start::step]) for step in (1, 2, 3) for start in range(step)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def sentence_pieces(x: tf.Tensor, model: bytes, **options: object) -> object:
    tokenizer = text.SentencepieceTokenizer(model, **options)
    tokens = tokenizer.tokenize(x)
    others = (tokenizer.string_to_id if tokens.dtype == tf.string else tokenizer.id_to_string)(tokens)
    return tokens, tokenizer.tokenize_with_offsets(x), tokenizer.detokenize(tokens), others, tokenizer.vocab_size()


def best_segmentations(x: tf.Tensor, model: bytes) -> object:
    tokenizer = text.SentencepieceTokenizer(model, nbest_size=2, return_nbest=True)
    return tokenizer.tokenize(x).values, tokenizer.tokenize_with_offsets(x)[1].values


def cases() -> dict[str, Callable[[tf.Tensor], object]]:
    """A name that ends in a star gets only valid UTF-8."""
    unigram, bpe = trained("unigram", vocab_size=60), trained("bpe", vocab_size=310, byte_fallback=True)
    by_space = whitespace_tokenizer.gen_whitespace_tokenizer.whitespace_tokenize_with_offsets
    by_script = unicode_script_tokenizer.gen_unicode_script_tokenizer.unicode_script_tokenize_with_offsets
    return {
        "normal forms": lambda x: [text.normalize_utf8(x, form) for form in ("NFC", "nfd", "NFKC", "NFKD")],
        "case folding": text.case_fold_utf8,
        "source offsets*": lambda x: [source_offsets(x, form) for form in ("NFC", "NFD", "NFKC", "NFKD")],
        "white space": text.WhitespaceTokenizer().tokenize_with_offsets,
        "white space in code points": partial(of_code_points, op=by_space),
        "scripts": partial(of_code_points, op=by_script),
        "scripts with white space": partial(of_code_points, op=by_script, keep_whitespace=True),
        "characters": text.UnicodeCharTokenizer().tokenize_with_offsets,
        "split on classes": lambda x: text.regex_split_with_offsets(
            x, r"[,a]|\s+|[a-k]+|\p{Han}", r"\s|[a-c]+|\p{Han}"
        ),
        "split on a pattern": lambda x: text.regex_split_with_offsets(x, r"^k|\[unused\d+\]|[^a-z]+", r"\[.*"),
        "bert": lambda x: text.BertTokenizer(table(), lower_case=True).tokenize_with_offsets(x),
        "word pieces": partial(word_pieces, max_bytes_per_word=12),
        "word pieces of characters": partial(word_pieces, split_unknown_characters=True, max_chars_per_token=3),
        "word pieces with no unknown token": partial(word_pieces, unknown_token=None, suffix_indicator=""),
        "fast word pieces": partial(fast_word_pieces, max_bytes_per_word=12),
        "fast word pieces of words": partial(fast_word_pieces, no_pretokenization=True, max_bytes_per_word=12),
        "fast word pieces there and back": there_and_back,
        "fast normalizer": lambda x: text.FastBertNormalizer(True).normalize_with_offsets(x),
        "trimming": trimmed,
        "sentence pieces": partial(sentence_pieces, model=unigram),
        "sentence pieces as strings": partial(
            sentence_pieces, model=bpe, out_type=tf.string, add_bos=True, add_eos=True, reverse=True
        ),
        "best sentence pieces*": partial(best_segmentations, model=unigram),
    }


def plain(x: object) -> object:
    """Writes an array for JSON, with bytes as Latin-1."""
    array = np.asarray(x, object if isinstance(x, bytes) else None)
    items = [item.decode("latin-1") if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    return array.dtype.str, array.shape, items


def record(build: Callable[[tf.Tensor], object], batches: list[list[bytes]]) -> object:
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.string, [None], "x")
        fetches = [y.name for y in tf.nest.flatten(build(x), expand_composites=True)]
        session.run(tf.compat.v1.tables_initializer("init"))
        steps = [
            (plain(np.array(texts, object)), list(map(plain, session.run(fetches, {x: texts})))) for texts in batches
        ]
    return {"graph": graph.as_graph_def().SerializeToString().decode("latin-1"), "fetches": fetches, "steps": steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--strings", type=int, default=60)
    parser.add_argument("--output", type=Path, default=RECORDING)
    args = parser.parse_args()
    rng, recorded = random.Random(args.seed), {}
    for name, build in cases().items():
        batches = [batch(rng, count, name.endswith("*")) for count in (args.strings, 3, 1)]
        recorded[name.rstrip("*")] = record(build, batches)
    args.output.write_bytes(lzma.compress(json.dumps(recorded).encode()))


if __name__ == "__main__":
    main()
