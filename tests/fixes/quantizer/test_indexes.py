"""The indexed model answers as upstream's does, and the other shortcuts choose as they should."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import assert_parity, needs_quantizer

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.speed import direct_minmax, graph_indexes
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of

pytestmark = needs_quantizer
NEW = numpy_helper.from_array(np.float32([1]), "new")


def names(nodes):
    return {key: [node.name for node in value] for key, value in nodes.items() if value}


EDITS = {
    "initializers": lambda m, _: [
        m.add_initializer(NEW),
        m.add_initializer(NEW),
        m.remove_initializer(m.get_initializer("w")),
        *(m.get_initializer(name) for name in ("w", "new", "absent")),
        m.is_graph_input("w"),
    ],
    "interface": lambda m, _: [(m.is_graph_input(n), m.is_graph_output(n), m.get_tensor_type(n)) for n in "xwya"],
    "find": lambda m, new: [
        *(m.find_node_by_name(name, new, m.graph()) for name in ("A", "added", "absent")),
        m.find_node_by_name("added", [], m.graph()),
        m.find_node_by_name("A", new, type(m.graph())()),
    ],
    "rewire": lambda m, _: [
        names(m.input_name_to_nodes()),
        m.replace_input_of_all_nodes("x", "a"),
        m.replace_input_of_all_nodes("a", "b"),
        m.replace_input_of_all_nodes("absent", "b"),
        m.replace_output_of_all_nodes("y", "z"),
        m.replace_output_of_all_nodes("z", "zz"),
        m.replace_output_of_all_nodes("absent", "zz"),
        names(m.input_name_to_nodes()),
    ],
    "remove": lambda m, _: [
        names(m.input_name_to_nodes()),
        m.remove_nodes([m.nodes()[0]]),
        names(m.input_name_to_nodes()),
        m.remove_nodes([copy_of(m.nodes()[0])]),
    ],
    "clean": lambda m, _: [m.remove_nodes([m.nodes()[0]]), m.clean_initializers()[1]],
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_indexed_model_is_upstreams(edit):
    def quantizer():
        text = "g (float[2] x, float[2] w) => (float[2] y) { a = Add(x, w)  y = Sum(a, x, v) }"
        source = probing.model(text, w=(2,), v=(2,), unread=(2,))
        source.graph.node[0].name, source.graph.node[1].name = "A", "Y"
        model = seams.upstream("quantization.onnx_model").ONNXModel(source)
        added = [helper.make_node("Neg", [], [], "added")]
        return SimpleNamespace(model=model, new_nodes=added, nodes_to_quantize=["A"], nodes_to_exclude=None)

    theirs, ours = quantizer(), quantizer()
    assert graph_indexes._with_indexes(lambda q: edit(q.model, q.new_nodes), ours) == edit(
        theirs.model, theirs.new_nodes
    )
    assert ours.model.model == theirs.model.model and vars(ours.model).keys() == vars(theirs.model).keys()
    assert type(ours.model) is type(theirs.model) and ours.nodes_to_quantize == ["A"]


def test_find_by_name_scans_only_lists_that_have_no_index():
    def look(quantizer):
        assert quantizer.nodes_to_exclude == frozenset("a")
        lists = (quantizer.model.initializer(), quantizer.new_nodes, [NEW])
        return [graph_indexes._find_by_name(lambda name, items: (name, len(items)), "new", items) for items in lists]

    model = seams.upstream("quantization.onnx_model").ONNXModel(probing.model("g () => () {}", new=np.float32([1])))
    quantizer = SimpleNamespace(model=model, new_nodes=[], nodes_to_quantize=None, nodes_to_exclude=["a"])
    assert graph_indexes._with_indexes(look, quantizer) == [NEW, None, ("new", 1)]


@pytest.mark.parametrize(
    ("others", "size"),
    [
        ("", 15),
        (", float[N, 3] a, float[0, N] b, float[N, N] c", 55),
        (", float[?] a", np.inf),
        (", float[M] a", np.inf),
    ],
)
def test_the_size_of_a_samples_activations(others, size):
    model = probing.model(f"g (float[N, 3] x, int64[?] i) => (float[N, 3] x{others}) {{}}")
    infos = walk.value_infos(model.graph)
    calibrator = SimpleNamespace(model=model, select_tensors_to_calibrate=lambda _: (infos.keys() - {"i"}, infos))
    feed = {"x": np.zeros((5, 3)), "i": np.zeros(7), "extra": np.zeros(9)}
    assert direct_minmax._DirectMinMax(calibrator, None)._activation_size(feed) == size


@pytest.mark.parametrize(("most", "is_augmented"), [(32, False), (31, True)])
def test_minmax_uses_the_augmented_graph_only_past_its_limit(most, is_augmented, monkeypatch):
    monkeypatch.setattr(direct_minmax, "_MOST_ELEMENTS", most)
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    assert bool(probing.calls(lambda: probing.static(source), "reduced_extremes")) == is_augmented
    assert_parity(lambda: probing.static(source))
