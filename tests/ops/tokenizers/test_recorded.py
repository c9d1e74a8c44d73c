"""TF-Text's ops give the answers that `scripts/record_text_ops.py` recorded from it."""

import json
import lzma
import os
import sys
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.backend_testing import assert_compiles_right
from support.differential import assert_same
from support.kernel_testing import guarded_backend
from support.native import native
from support.twins import RecordingBackend

from tensorkiln import errors, hlo, ops
from tensorkiln.formats import messages
from tensorkiln.formats.flat_buffers import RootTable
from tensorkiln.graph.importer import import_graph
from tensorkiln.graph.nodes import Endpoint, parse_endpoint
from tensorkiln.hlo.host_calls import HostCall
from tensorkiln.hlo.parser import parse
from tensorkiln.hlo.printer import to_text
from tensorkiln.hlo.routines.normalization import Normalize
from tensorkiln.runtime.session import Session

RECORDING = Path(os.environ.get("TENSORKILN_TEST_TEXT_RECORDING") or Path(__file__).with_name("recorded.json.xz"))
CASES = json.loads(lzma.decompress(RECORDING.read_bytes()))
ON_EXECUTOR = ["split on classes", "word pieces", "fast word pieces", "fast normalizer", "sentence pieces"]
NATIVE = {
    "normal forms": ["NormalizeUTF8"],
    "case folding": ["CaseFoldUTF8"],
    "white space": ["TFText>WhitespaceTokenizeWithOffsetsV2"],
    "white space in code points": ["WhitespaceTokenizeWithOffsets"],
    "scripts with white space": ["UnicodeScriptTokenizeWithOffsets"],
    "split on classes": ["RegexSplitWithOffsets"],
    "word pieces": ["WordpieceTokenizeWithOffsets"],
    "word pieces of characters": ["WordpieceTokenizeWithOffsets"],
    "fast word pieces": ["FastWordpieceTokenizeWithOffsets"],
    "fast word pieces of words": ["FastWordpieceTokenizeWithOffsets"],
    "fast word pieces there and back": ["TFText>FastWordpieceDetokenize"],
    "fast normalizer": ["FastBertNormalize"],
    "trimming": ["TFText>RoundRobinTrim", "TFText>RoundRobinGenerateMasks"],
}


def array(dtype, shape, items):
    return np.array([x.encode("latin-1") if isinstance(x, str) else x for x in items], dtype).reshape(shape)


def graph_of(name):
    return import_graph(messages.parse(messages.GraphDef, CASES[name]["graph"].encode("latin-1")), ops.lookup)


def prepared(name, engine, backend, graph=None):
    session = Session(graph or graph_of(name), engine=engine)
    session.compiler.backend = backend
    session.prepare([], [], ["init"])([], None)
    run = session.prepare([Endpoint("x")], list(map(parse_endpoint, CASES[name]["fetches"])), [], [(None,)])
    return lambda strings, session=session: run([strings], None)


def assert_replays(name, engine, backend):
    run = prepared(name, engine, backend)
    for strings, expected in CASES[name]["steps"]:
        for fetch, ours, theirs in zip(CASES[name]["fetches"], run(array(*strings)), expected, strict=True):
            assert_same(ours, array(*theirs), label=fetch)


@pytest.mark.parametrize("name, engine", [*((name, "auto") for name in CASES), *((x, "dataflow") for x in ON_EXECUTOR)])
def test_the_evaluator_and_the_host_give_tf_texts_answers(name, engine):
    assert_replays(name, engine, RecordingBackend())


@pytest.mark.parametrize("name", [pytest.param(name, marks=native(*names)) for name, names in NATIVE.items()])
def test_native_code_gives_tf_texts_answers(name):
    assert_replays(name, "auto" if name.startswith("word pieces") else "compiled", guarded_backend())


@pytest.mark.parametrize(
    "name, called",
    [
        ("bert", set()),
        ("fast word pieces", set()),
        ("fast normalizer", set()),
        ("split on a pattern", {"RegexSplitWithOffsets"}),
        (
            "sentence pieces",
            {
                f"Sentencepiece{x}Op"
                for x in ("", "Tokenize", "TokenizeWithOffsets", "Detokenize", "IdToString", "VocabSize")
            },
        ),
    ],
)
def test_a_request_is_one_program_that_calls_only_libraries(name, called):
    assert_replays(name, "auto", backend := RecordingBackend())
    (program,) = backend.computations
    assert to_text(parse(to_text(program))) == to_text(program)
    assert {x.target.partition(".")[0] for x in program.walk() if isinstance(x, HostCall)} == called


def with_attribute(name, is_wanted, attribute, change):
    graph = graph_of(name)
    node = next(x for x in graph.nodes.values() if is_wanted(x))
    changed = replace(node, attrs={**node.attrs, attribute: change(node.attrs[attribute])})
    return replace(graph, nodes={**graph.nodes, node.name: changed})


def with_model(name, change):
    return with_attribute(name, lambda x: x.op == "Const" and x.attrs["dtype"] == np.uint8, "value", change)


@pytest.mark.parametrize("name", ["fast word pieces", "fast normalizer"])
def test_a_model_that_is_cut_short_is_refused(name):
    run = prepared(name, "auto", RecordingBackend(), with_model(name, lambda data: data[: len(data) // 2]))
    with pytest.raises(errors.InvalidArgumentError, match=r"Fast.*is damaged"):
        run(np.array([b"kiln"], object))


@pytest.mark.parametrize("name", ["fast word pieces of words", "fast normalizer"])
def test_native_code_stays_inside_a_damaged_trie(name):
    def damage(data):
        rng, damaged = np.random.default_rng(0), data.copy()
        places = rng.integers(len(data) // 2, len(data), len(data) // 40)
        damaged[places] = rng.integers(0, 256, len(places))
        # A vector's length comes before it, and must stay for the model to be read at all.
        table = RootTable(data.tobytes(), "the model")
        for field in (0, 1, 2) if "pieces" in name else (1, 3):
            start, _ = table.vector(field, 1)
            damaged[start - 4 : start] = data[start - 4 : start]
        return damaged

    graph, strings = with_model(name, damage), array(*CASES[name]["steps"][0][0])
    found, expected = (prepared(name, "compiled", x, graph)(strings) for x in (guarded_backend(), RecordingBackend()))
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


def test_a_pattern_that_matches_nothing_is_refused():
    def is_pattern(node):
        return node.op == "Const" and node.attrs["value"].shape == () and b"unused" in str(node.attrs["value"]).encode()

    graph = with_attribute("split on a pattern", is_pattern, "value", lambda old: np.array(b"(a*)", object))
    with pytest.raises(errors.InvalidArgumentError, match=r"RegexSplitWithOffsets.*never end"):
        prepared("split on a pattern", "auto", RecordingBackend(), graph)(np.array([b"kiln"], object))


def test_a_damaged_sentencepiece_model_is_refused():
    graph = with_attribute("sentence pieces", lambda x: x.op == "SentencepieceOp", "model", lambda model: model[:99])
    with pytest.raises(errors.OpError, match=r"SentencepieceOp.*SentencePiece says"):
        prepared("sentence pieces", "auto", RecordingBackend(), graph)(np.array([b"kiln"], object))


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(errors.UnavailableError, match=r"tensorkiln\[text\]"):
        assert_replays("sentence pieces", "auto", RecordingBackend())


def test_native_normal_forms_are_pythons_for_every_character():
    def forms(x):
        return [Normalize((x,), *form) for form in [(False, False, False), (False, True, False), (True, True, True)]]

    every = [x for x in map(chr, range(0x80, 0xE1000)) if unicodedata.category(x) not in ("Cn", "Co", "Cs", "Lo")]
    every += [
        x
        for x in map(chr, range(0x30000))
        if unicodedata.category(x) == "Lo" and not unicodedata.is_normalized("NFKD", x)
    ]
    texts = ["".join(every[start : start + 50]) for start in range(0, len(every), 50)]
    strings = np.array([text.encode() for text in texts + [unicodedata.normalize("NFD", x) for x in texts]], object)
    assert_compiles_right(
        hlo.trace(forms, hlo.TensorType(strings.dtype, strings.shape)), [strings], backend=guarded_backend()
    )
