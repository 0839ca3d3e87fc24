import numpy as np
import onnx
import pytest
from support import refuses

from ortquant_fixes import compare
from ortquant_fixes.accuracy import outputs
from ortquant_fixes.fixes import probing
from ortquant_fixes.measure.timing import Speed

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _no_clock(monkeypatch):
    monkeypatch.setattr("ortquant_fixes.measure.comparison.time_against", lambda *_: Speed(2, 1.9, 2.1))


def compared(text, changed, feeds, **options):
    """The float model has `factor` = 1, and the other one has `changed`."""
    for path, factor in (("a.onnx", np.ones_like(changed)), ("b.onnx", changed)):
        onnx.save(probing.model(text, factor=np.float32(factor)), path)
    return compare("a.onnx", "b.onnx", feeds, **options)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("given", "made", "body", "is_state"),
    [
        ("past_key_values_0_key", "present_0_key", "Neg(IN)", True),
        ("x", "present_0_key", "Neg(IN)", True),
        ("past", "present", "Neg(IN)", True),
        ("past", "presentation", "Neg(IN)", False),
        ("x", "present", "Neg(IN)", False),
        ("state", "stateN", "Neg(IN)", True),
        ("h0", "hn", "Neg(IN)", True),
        ("cache_in", "cache_out", "Neg(IN)", True),
        ("before", "after", "Concat<axis = 0>(IN, y)", True),
        ("before", "after", "Concat<axis = 1>(IN, y)", False),
        ("image_in", "image_out", "Neg(IN)", False),
        ("input", "output", "Neg(IN)", False),
    ],
)
def test_state_is_known_by_name_or_by_growing(given, made, body, is_state):
    text = f"g (float[N, 4] {given}) => (float[N, 4] y, float[A, B] {made}) {{ y = Abs(IN)  {made} = {body} }}"
    names, state = outputs.choose_outputs(probing.model(text.replace("IN", given)).graph, None)
    assert names == (["y"] if is_state else ["y", made]) and state == [made] * is_state


def test_the_last_state_of_a_recurrent_layer_is_state():
    text = """g (float[T, 1, 2] x, float[1, 1, 2] a) => (float[T, 1, 1, 2] y, float[1, 1, 2] b) {
        y, b = RNN<hidden_size = 2>(x, w, w, "", "", a) }""".replace('""', "")
    assert outputs.state_outputs(probing.model(text, w=(1, 2, 2)).graph) == ["b"]


@pytest.mark.parametrize(
    ("step", "is_passed_on"),
    [
        *((step, True) for step in ("Identity(IN)", "Cast<to = 1>(IN)", "Slice(IN, i, j)", "Gather(IN, i)")),
        ("Split(IN)", True),
        ("Neg(IN)", False),
    ],
)
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_recurrent_state_is_followed_through_nodes_that_only_pass_it_on(step, is_passed_on, side):
    before, after = (step if side == each else "Identity(IN)" for each in ("before", "after"))
    text = f"""g (float[T, 1, 2] x, float[1, 1, 2] a) => (float[1, 1, 2] b, float[T, 1, 1, 2] z) {{
        first = {before.replace("IN", "a")}  y, last = RNN<hidden_size = 2>(x, w, w, , , first)
        b = {after.replace("IN", "last")}  z = Identity(y) }}"""
    graph = probing.model(text, w=(1, 2, 2), i=np.int64([0]), j=np.int64([1])).graph
    assert outputs.state_outputs(graph) == ["b"] * is_passed_on


def test_outputs_can_be_chosen_and_state_alone_is_judged():
    graph = probing.model("g (float[4] state) => (float[4] new_state) { new_state = Neg(state) }").graph
    assert outputs.choose_outputs(graph, None) == outputs.choose_outputs(graph, "new_state") == (["new_state"], [])
    with refuses("no output 'y'. Choose among 'new_state'"):
        outputs.choose_outputs(graph, ["y"])


@pytest.mark.parametrize(
    ("name", "body", "is_embedding"),
    [
        ("y", "n = LayerNormalization(x, s)  y = Mul(s, n)", True),
        ("y", "h = MatMul(x, w)  l = ReduceL2(h)  y = Div(h, l)", True),
        *(
            ("y", f"h = MatMul(x, w)  l = {length}(h)  d = {guard}(l, s)  y = Div(h, d)", True)
            for length in ("ReduceL2", "Sqrt")
            for guard in ("Clip", "Expand", "Max", "Add")
        ),
        ("y", "h = MatMul(x, w)  l = ReduceSum(h)  y = Div(h, l)", False),
        ("y", "h = MatMul(x, w)  l = ReduceL2(h)  y = Mul(h, l)", False),
        ("last_hidden_state", "last_hidden_state = MatMul(x, w)", True),
        ("y", "n = LayerNormalization(x, s)  y = MatMul(n, w)", False),
        ("logits", "logits = LayerNormalization(x, s)", False),
    ],
)
def test_embeddings(name, body, is_embedding):
    graph = probing.model(f"g (float[N, 4] x) => (float[N, 4] {name}) {{ {body} }}", w=(4, 4), s=(4,)).graph
    assert outputs.embedding_outputs(graph) == ({name} if is_embedding else set())


def test_an_embedding_has_no_top1_unless_it_is_asked_for():
    arguments = "g (float[1, 4] x) => (float[1, 4] embedding) { embedding = Mul(x, factor) }", 2, normal(12, 4)
    assert compared(*arguments).comparison.agreement["embedding"] == {"top1": None, "cosine": 1, "sqnr": 0}
    assert compared(*arguments, target="top1=0.5", outputs=["embedding"]).score == 1
    with refuses("for an embedding use cosine"):
        compared(*arguments, target="top1=0.5")


def test_each_joined_part_is_judged_on_its_own():
    text = """g (float[1, 2, N] x) => (float[1, M, 4] y) <float size = {1000}> {
        boxes = Mul(x, size)  scores = Mul(x, factor)  one = Concat<axis = 1>(boxes, scores)
        both = Concat<axis = 2>(one, one)  y = Transpose<perm = [0, 2, 1]>(both) }"""
    result = compared(text, -1, [normal(1, 2, 3 + index) for index in range(12)], target="cosine=0.99")
    cosines = {name: scores["cosine"] for name, scores in result.comparison.agreement.items()}
    assert list(cosines) == ["y", "y[boxes]", "y[scores]"] and cosines["y[boxes]"] == 1
    assert (result.outcome, result.score) == ("missed", pytest.approx(-1))
    assert result.comparison.agreement["y[scores]"]["top1"] == 0


def test_parts_are_found_behind_a_cast():
    text = """g (float[1, 2] x) => (float16[1, 4] y) <float size = {1000}> {
        boxes = Mul(x, size)  scores = Mul(x, factor)  both = Concat<axis = 1>(boxes, scores)
        y = Cast<to = 10>(both) }"""
    assert compared(text, -1, normal(12, 2)).comparison.agreement["y[scores]"]["cosine"] == pytest.approx(-1)


@pytest.mark.parametrize(
    ("link", "parts"),
    [("Concat<axis = 0>(LAST, OWN)", []), ("Concat<axis = 0>(LAST, LAST)", ["x", "n"]), ("Identity(LAST)", ["x", "n"])],
)
def test_a_chain_may_be_longer_than_pythons_stack(link, parts):
    links = (f"n{i} = Neg(x)  c{i + 1} = {link.replace('LAST', f'c{i}').replace('OWN', f'n{i}')}" for i in range(1500))
    text = f"g (float[N] x) => (float[M] c1500) {{ n = Neg(x)  c0 = Concat<axis = 0>(x, n)  {' '.join(links)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    assert outputs.state_outputs(model.graph) == ["c1500"] and not outputs.embedding_outputs(model.graph)
    found = outputs.joined_parts(model.graph, ["c1500"])
    assert found.get("c1500", []) == parts
    assert len(outputs.with_part_maps(model, found)[0].graph.node) - len(model.graph.node) == (1507 if parts else 0)


def padded(**more):
    mask = np.array([[1, 1, 0]], np.int64)
    return [{"x": normal(1, 3, 4), "attention_mask": mask, **more} for _ in range(12)]


PADDED = "g (float[1, S, 4] x, int64[1, T] attention_mask MORE) => (float[1, S, 4] y) { y = Mul(x, factor) }"


def test_positions_that_the_mask_hides_are_not_judged():
    found = compared(PADDED.replace("MORE", ""), np.array([[1], [1], [np.nan]]), padded()).comparison
    assert found.agreement["y"] == {"top1": 1, "cosine": 1, "sqnr": 150} and "mask hides" in found.notes[0]


def test_a_mask_that_covers_a_cache_ends_with_the_new_tokens():
    feeds = [feed | {"attention_mask": np.array([[0, 0, 1, 1, 0]])} for feed in padded(input_ids=np.array([[1, 2, 3]]))]
    found = compared(PADDED.replace("MORE", ", int64[1, S] input_ids"), np.array([[1], [1], [-1]]), feeds)
    assert found.comparison.agreement["y"]["top1"] == 1


def test_an_encoders_mask_hides_nothing_of_a_decoder():
    feeds = padded(decoder_input_ids=np.array([[1, 2, 3]]))
    found = compared(PADDED.replace("MORE", ", int64[1, S] decoder_input_ids"), np.array([[1], [1], [-1]]), feeds)
    assert found.comparison.agreement["y"]["top1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("length", "sqnr"), [("S", 150), ("3", 0)])
def test_a_score_per_token_is_masked_but_a_score_per_class_is_not(length, sqnr):
    text = f"g (float[1, {length}] x, int64[1, S] attention_mask) => (float[1, {length}] y) {{ y = Mul(x, factor) }}"
    feeds = [feed | {"x": np.float32([[0, 0, 1 + index]]) + (sqnr > 0)} for index, feed in enumerate(padded())]
    assert compared(text, np.array([1, 1, 0]), feeds).comparison.agreement["y"]["sqnr"] == sqnr


def test_perplexity_and_labels_skip_padding():
    text = PADDED.replace("MORE", ", int64[1, S] input_ids")
    feeds = padded(
        input_ids=np.array([[1, 2, 3]]),
    )
    feeds = [feed | {"label": feed["x"].argmax(-1)} for feed in feeds]
    assert compared(text, np.array([[1], [-1], [-1]]), feeds, target="perplexity_rise=0.01").score == 0
    assert compared(text, np.array([[9], [1], [1]]), feeds, target="perplexity_rise=0.01").outcome == "missed"
    assert compared(text, np.array([[1], [1], [-1]]), feeds, target="accuracy_drop=0.5").score == 0


@pytest.mark.parametrize("label", [lambda x: x.argmax(), lambda x: np.eye(4)[x.argmax()], lambda x: [int(x.argmax())]])
def test_the_drop_in_accuracy(label):
    text, inputs = "g (float[1, 4] x) => (float[1, 4] y) { y = Mul(x, factor) }", normal(12, 4)
    assert compared(text, -1, [(x, label(x)) for x in inputs], target="accuracy_drop=0.1").score == 1
    with refuses("accuracy_drop, which needs .* `label`"):
        compared(text, -1, inputs, target="accuracy_drop=0.1")


def test_a_change_of_length_is_said_and_not_scored():
    text = """g (float[1] x) => (float[N] y) <float zero = {0}, float one = {1}, float five = {5}> {
        end = Mul(five, factor)  steps = Range(zero, end, one)  y = Add(steps, x) }"""
    result = compared(text, 2, normal(12, 1), target="cosine=0.9")
    assert (result.outcome, result.score, result.ok) == ("not shown", None, False)
    assert "length differs from float's ('y' in 12 of 12 samples)" in result.verdict
    assert set(result.comparison.agreement["y"].values()) == {None}
    assert "differ in length" in compared(text, 2, normal(12, 1)).verdict


@pytest.mark.parametrize("bad", [[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf]], ids=str)
def test_a_sample_whose_float_output_is_not_finite_is_refused(bad):
    with refuses("Sample 1 makes the float model's output 'y' NaN or infinite"):
        compared("g (float[2] x) => (float[2] y) { y = Mul(x, factor) }", 1, np.float32([[-np.inf, 1], bad]))
