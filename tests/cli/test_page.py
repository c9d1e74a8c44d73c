"""The page of `inspect --html`, in headless Chromium."""

import itertools
import random
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from playwright.sync_api import sync_playwright
from support.saved_files import tf1, write_graph, write_meta
from tensorflow.python.ops import control_flow_util

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or pytest.skip("needs the program chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE.split(), timeout=0)


@pytest.fixture
def show(browser, command):
    """Opens a model's page. It must raise no error and load nothing else."""
    page, troubles = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.set_default_timeout(300_000)
    page.on("pageerror", troubles.append)
    page.on("request", lambda request: request.url.endswith("/page.html") or troubles.append(request.url))

    def show(model, *options):
        path = write_graph(Path("graph.pb"), model) if callable(model) else model
        assert command("inspect", path, "--html", "page.html", *options) == (0, "", "")
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield show
    page.close()
    assert troubles == []


def write_nodes(nodes):
    """Each is a name, an op and its inputs."""
    graph = tf1.GraphDef()
    for name, op, *inputs in nodes:
        graph.node.add(name=name, op=op, input=inputs).attr["dtype" if op == "Placeholder" else "T"].type = 1
    Path("graph.pb").write_bytes(graph.SerializeToString())
    return "graph.pb"


def names(page, kind=""):
    return page.locator(f".box{kind} > .face > title").all_text_contents()


def find(page, query):
    page.fill("#search", query)
    page.press("#search", "Enter")
    return page.inner_text("#details")


def assert_tidy(page):
    """No two closed boxes overlap, and the selected one is in view."""
    bounds = "elements => elements.map(x => x.getBoundingClientRect().toJSON())"
    boxes = page.locator(":is(.leaf, .folded) > .face > .frame").evaluate_all(bounds)
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    for box in page.locator(".selected > .face > .frame").evaluate_all(bounds):
        assert 360 < box["left"] < 1400 and 0 < box["top"] < 900


def layers():
    x = tf1.placeholder(tf.float32, [None, 4], "x")
    for name in "first", "second":
        with tf.name_scope(name):
            x = tf.tanh(x @ tf.constant(1.0, shape=[4, 4], name="weights"))


def test_scopes_fold(show):
    page = show(layers)
    page.click("#fold")
    assert names(page) == ["x", "first", "second"]
    page.locator(".folded > .face").first.click()
    assert names(page, ".leaf") == ["x", "first/matmul", "first/Tanh"]
    assert_tidy(page)
    page.keyboard.press("Enter")
    assert names(page, ".leaf") == ["x"]
    page.click("#unfold")
    assert (names(page, ".open"), names(page, ".folded")) == (["first", "second"], [])


def test_search_unfolds_and_details_lead_on(show):
    page = show(layers)
    page.click("#fold")
    assert "float32 [?, 4]" in find(page, "second tanh")
    assert names(page, ".selected") == ["second/Tanh"]
    page.click("#details >> text=second/matmul:0")
    assert names(page, ".selected") == ["second/matmul"]
    assert "float32 [4, 4]" in find(page, "first/weights")
    assert names(page, ".selected") == ["first/matmul"]
    assert_tidy(page)
    find(page, "nothing like it")
    assert page.inner_text("#results") == "0 nodes"


def test_dragging_moves_the_picture_and_opens_nothing(show):
    page = show(layers)
    page.click("#fold")
    box = page.locator(".folded > .face").first
    before = box.bounding_box()
    page.mouse.move(before["x"] + 9, before["y"] + 9)
    page.mouse.down()
    page.mouse.move(before["x"] + 109, before["y"] + 9, steps=4)
    page.mouse.up()
    assert (box.bounding_box()["x"] - before["x"], names(page, ".open")) == (pytest.approx(100, abs=1), [])
    page.click("#zoom-in")
    assert box.bounding_box()["width"] > before["width"]


@pytest.mark.parametrize("is_functional", [True, False])
def test_loops_are_marked(show, is_functional, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", is_functional)

    def build():
        x = tf1.placeholder(tf.float32, [4], "x")
        tf.negative(tf.while_loop(lambda i, h: i < 9, lambda i, h: (i + 1, tf.tanh(h)), (0, x), name="steps")[1])

    page = show(build)
    assert "Compiled in cluster 1" in find(page, "Tanh")
    assert names(page, ".loop") == ["steps"]
    assert page.locator(".loop .selected").count() == 1
    assert (page.locator(".edge.backward").count() > 0) != is_functional
    assert_tidy(page)


MIXED = [
    ("x", "Placeholder"),
    ("a", "Tanh", "x"),
    ("b", "Exp", "a"),
    ("odd/one", "Exotic", "b"),
    ("odd/text", "AsString", "odd/one"),
    ("c", "Sin", "odd/one"),
    ("d", "Cos", "c"),
]


def test_clusters_and_obstacles_are_marked(show):
    page = show(write_nodes(MIXED), "--device", "cuda")
    assert (names(page, ".leaf.unsupported"), names(page, ".leaf.uncompiled")) == (["odd/one"], ["odd/text"])
    colour = "elements => elements.map(x => getComputedStyle(x).stroke)"
    a, b, c, d = page.locator(".leaf.compiled > .face > .frame").evaluate_all(colour)
    assert a == b != c == d
    assert "Not compiled, on cpu: its op runs only on the host" in find(page, "odd/text")
    assert page.locator(".leaf.compiled .device").all_text_contents() == ["cuda"] * 4
    page.click("#fold")
    assert names(page, ".folded.unsupported") == ["odd"]


def test_what_is_fed_need_not_be_supported(show):
    page = show(write_nodes(MIXED), "--shape", "odd/one=3")
    assert "odd/one" in names(page) and names(page, ".unsupported") == []
    page.select_option("#view", "Whole graph")
    assert names(page, ".leaf.unsupported") == ["odd/one"]


def test_what_no_output_needs_says_so(show):
    function = tf.function(lambda x: [tf.sin(x, name="spare"), tf.cos(x)][1], autograph=False)
    page = show(lambda: function(tf1.placeholder(tf.float32, [2], "x")))
    assert "never runs" in find(page, "spare")
    assert "Compiled" in find(page, "Cos")


def test_the_saver_is_left_out(show, tmp_path):
    page = show(write_meta(tmp_path / "model"))
    page.select_option("#view", "Whole graph")
    assert "y" in names(page) and names(page, ".unsupported") == []


def test_names_stay_text(show):
    odd = ["</script><b id=markup>", "<!--<script>", 'a&amp;b "$data" ${x} \u2028', "__proto__", "constructor", "7"]
    page = show(write_nodes([("x", "Placeholder"), *((name, name, last) for last, name in zip(["x", *odd], odd))]))
    assert names(page, ".leaf") == ["x", *odd]
    for name in odd:
        page.fill("#search", name)
        page.press("#search", "Enter")
        assert page.text_content("#details h2") == name
    assert page.locator("#markup").count() == 0


@pytest.mark.parametrize(
    "nodes",
    [
        [],
        [("a", "Neg", "b"), ("b", "Neg", "a"), ("c", "Neg", "b"), ("d", "Neg", "d")],
        [("a", "Neg", "absent"), ("a/b", "Neg", "a:7"), ("a//", "Neg", "a/b"), ("/", "Neg", "^a")],
        [("/".join("s" * depth), "Placeholder") for depth in range(1, 300)],
    ],
    ids=["empty", "cycles", "dangling", "deep"],
)
def test_any_graph_has_a_page(show, nodes):
    page = show(write_nodes([("x", "Placeholder"), *nodes]))
    page.select_option("#view", "Whole graph")
    for name, *_ in nodes[-4:]:
        find(page, name)
        assert names(page, ".selected") == [name]
    assert "x" in names(page)


def test_ten_thousand_nodes_without_scopes(show):
    choose = random.Random(0).randrange
    sums = [(f"n{i}", "AddV2", f"n{i - 1}", f"n{choose(max(i - 3, 0), i)}") for i in range(1, 10_000)]
    page = show(write_nodes([("n0", "Placeholder"), *sums]))
    assert 10 < len(names(page)) <= 200
    find(page, "n7654")
    assert names(page, ".selected") == ["n7654"]
    assert len(names(page)) <= 400
    assert_tidy(page)
    find(page, "AddV2")
    assert page.inner_text("#results").startswith("9,999 nodes")
    assert page.locator("#results .row").count() <= 101
