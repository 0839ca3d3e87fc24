import inspect
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import no_warning, refuses, warns

from ortquant_fixes import record
from ortquant_fixes.fixes import probing
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import read_samples
from ortquant_fixes.storage.transaction import Transaction

NEGATE = probing.model("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def session(path=None, model=NEGATE):
    if path:
        Path(path).parent.mkdir(exist_ok=True)
        onnx.save(model, path)
    return onnxruntime.InferenceSession(path or model.SerializeToString(), providers=["CPUExecutionProvider"])


def call(runner, value):
    return runner.run(None, {"x": np.float32([value])})[0][0]


def recorded(folder):
    values = []
    for path in sorted(Path(folder).iterdir()):
        with np.load(path) as stored:
            values.append(int(stored["x"][0]))
    return values


def test_the_calls_in_the_block_become_samples():
    runner, before = session("net.onnx"), dict(vars(onnxruntime.InferenceSession))
    call(runner, 1)
    with no_warning(), record("deep/samples"):
        assert call(runner, 2) == -2
        runner.run(output_names=["y"], input_feed={"x": np.float32([3])}, run_options=onnxruntime.RunOptions())
    call(runner, 4)
    assert [feed["x"][0] for feed in read_samples("deep/samples/net", Inputs(NEGATE), Path())] == [2, 3]
    assert dict(vars(onnxruntime.InferenceSession)) == before


def test_each_model_gets_a_folder():
    with record("samples"):
        for value, path in enumerate(["a/Net.onnx", "b/net.onnx", "a/Net.onnx", None, None, "a/ odd .onnx"]):
            call(session(path), value)
    folders = {folder.name: recorded(folder) for folder in Path("samples").iterdir()}
    assert folders == {"Net": [0, 2], "net_1": [1], "model": [3, 4], "model_1": [5]}


def test_the_kept_calls_are_spread_over_the_whole_run():
    runner = session()
    for folder in ("samples", "again"):
        with record(folder, limit=40):
            for value in range(400):
                call(runner, value)
    kept = recorded("samples/model")
    assert len(kept) == 40 and kept == sorted(kept) == recorded("again/model")
    assert min(np.bincount(np.array(kept) // 100, minlength=4)) >= 5


def test_lists_ort_values_text_and_any_name_are_saved():
    text = "g (float[N] file, int32[N] b, string[N] c) => (float[N] y) { y = Neg(file) }"
    feed = {"file": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1])), "b": [2], "c": np.array(["é"], object)}
    with no_warning(), record("samples", limit=1):
        session(model=probing.model(text)).run(None, feed)
    with np.load("samples/model/000000.npz") as stored:
        assert (stored["file"][0], stored["b"].dtype, stored["c"][0]) == (1, np.int32, "é")


def test_a_call_that_fails_is_no_sample_and_its_error_ends_the_recording():
    runner = session()
    with pytest.raises(Exception, match="Unexpected input data type"), record("samples"):
        call(runner, 1)
        runner.run(None, {"x": np.int64([2])})
    call(runner, 3)
    assert recorded("samples/model") == [1]


def test_a_feed_that_cannot_be_saved_does_not_stop_the_application():
    runner = session(model=probing.model("g (seq(float[N]) x) => (int64 y) { y = SequenceLength(x) }"))
    with warns(r"stopped after 0 samples: its input 'x' is a seq\(tensor\(float\)\)"), record("samples"):
        assert runner.run(None, {"x": [np.float32([1])]}) == [1]
    assert not list(Path("samples/model").iterdir())


def ort_value(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


BINDERS = {
    "array": lambda binding, array: binding.bind_cpu_input("x", array),
    "value": lambda binding, array: binding.bind_ortvalue_input(name="x", ortvalue=ort_value(array)),
    "pointer": lambda binding, array: binding.bind_input("x", "cpu", 0, np.float32, array.shape, array.ctypes.data),
}


@pytest.mark.parametrize("bind", BINDERS.values(), ids=BINDERS)
def test_a_binding_is_read_as_each_run_finds_it(bind):
    runner, first, second, seen = session(), np.float32([1]), np.float32([5]), []
    binding, before = runner.io_binding(), dict(vars(onnxruntime.IOBinding))

    def run():
        binding.bind_output("y")
        runner.run_with_iobinding(binding)
        seen.append(-binding.copy_outputs_to_cpu()[0][0])

    with no_warning(), record("samples"):
        bind(binding, first), run()
        first[0] = 2
        run()
        bind(binding, second), run()
        binding.clear_binding_inputs()
        with pytest.raises(RuntimeError):
            run()
        bind(binding, first), run()
    assert recorded("samples/model") == seen == [1, 2, 5, 2] and dict(vars(onnxruntime.IOBinding)) == before


def test_an_input_that_the_run_overwrites_is_saved_as_it_went_in():
    runner, state = session(), np.float32([3])
    with record("samples"):
        binding = runner.io_binding()
        BINDERS["pointer"](binding, state)
        binding.bind_output("y", "cpu", 0, np.float32, [1], state.ctypes.data)
        runner.run_with_iobinding(binding)
    assert (recorded("samples/model"), state[0]) == ([3], -3)


def test_pointers_of_any_type_and_shape_are_read():
    feed = {"x": np.zeros((0, 2), "f"), "ids": np.int64([[1, 2], [3, 4]]), "flag": np.array(True)}
    runner = session(
        model=probing.model("g (float[N, 2] x, int64[2, 2] ids, bool flag) => (float[N, 2] y) { y = Neg(x) }")
    )
    with no_warning(), record("samples"):
        binding = runner.io_binding()
        for name, array in feed.items():
            binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        binding.bind_output("y")
        runner.run_with_iobinding(binding)
    with np.load("samples/model/000000.npz") as stored:
        assert {name: repr(array) for name, array in stored.items()} == {name: repr(a) for name, a in feed.items()}


def test_inputs_that_were_bound_before_the_block_give_one_warning_and_end_nothing():
    runner = session()
    binding = runner.io_binding()
    binding.bind_cpu_input("x", np.float32([1])), binding.bind_output("y")
    with warns("2 of 3 runs could not be recorded .* 'x' was bound before the block") as caught, record("samples"):
        runner.run_with_iobinding(binding), runner.run_with_iobinding(binding), call(runner, 2)
    assert len(caught) == 1 and recorded("samples/model") == [2]


def test_the_other_ways_to_run_are_recorded():
    options, done, native = onnxruntime.SessionOptions(), threading.Event(), onnxruntime.capi._pybind_state
    options.intra_op_num_threads = 2  # run_async needs a pool.
    runner = onnxruntime.InferenceSession(NEGATE.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds, value, last = native.OrtValueVector(), ort_value(np.float32([2])), {"x": np.float32([3])}
    feeds.push_back(value._get_c_value())
    device = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    with no_warning(), record("samples"):
        runner.run_with_ort_values(["y"], {"x": ort_value(np.float32([1]))})
        runner.run_with_ortvaluevector(onnxruntime.RunOptions(), ["x"], feeds, ["y"], native.OrtValueVector(), [device])
        runner.run_async(["y"], last, lambda _results, event, _error: event.set(), done)
        assert done.wait(30)
    assert recorded("samples/model") == [1, 2, 3]


def test_the_draft_of_a_killed_recording_is_cleared():
    Path("samples/model").mkdir(parents=True)
    Transaction(path := Path("samples/model/000007.npz")).draft(path).write_bytes(b"PK")
    with record("samples"):
        call(session(), 1)
    assert recorded("samples/model") == [1]


def test_an_interrupted_block_still_says_why_it_stopped():
    runner = session(model=probing.model("g (seq(float[N]) x) => (int64 y) { y = SequenceLength(x) }"))
    with warns("stopped after 0 samples"), pytest.raises(KeyboardInterrupt), record("samples"):
        runner.run(None, {"x": [np.float32([1])]})
        raise KeyboardInterrupt


def test_threads_are_recorded():
    runner = session()
    with record("samples"):
        threads = [threading.Thread(target=call, args=(runner, value)) for value in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(recorded("samples/model")) == list(range(8))


def test_blocks_may_nest():
    runner = session()
    with record("outer"):
        with record("inner"):
            call(runner, 1)
        call(runner, 2)
    assert (recorded("outer/model"), recorded("inner/model")) == ([1, 2], [1])


def test_a_wrapper_that_someone_adds_in_the_block_stays():
    runner, calls = session(), []
    with record("samples"):
        inner = onnxruntime.InferenceSession.run
        onnxruntime.InferenceSession.run = lambda *arguments: calls.append(1) or inner(*arguments)
        call(runner, 1)
    try:
        call(runner, 2)
    finally:
        del onnxruntime.InferenceSession.run
    assert len(calls) == 2 and recorded("samples/model") == [1]


def test_earlier_samples_are_neither_lost_nor_mixed_in():
    with record("samples"):
        call(session(), 1)
    with refuses("already holds samples"), record("samples"):
        pass
    assert recorded("samples/model") == [1]


def test_a_limit_below_one_is_refused():
    with refuses("1 or more, not 0"), record("samples", limit=0):
        pass


def test_a_block_without_calls_says_so():
    with warns("Nothing was recorded in 'samples'"), record("samples"):
        pass


def test_a_method_that_was_bound_before_the_block_is_recorded():
    run = session().run
    code, signature = run.__code__, inspect.signature(run)
    with no_warning(), record("samples"):
        assert run(None, {"x": np.float32([1])})[0] == -1 and inspect.signature(run) == signature
    run(None, {"x": np.float32([2])})
    assert recorded("samples/model") == [1] and run.__code__ is code and not hasattr(run, "__wrapped__")


def test_optional_inputs_are_saved_when_they_are_given():
    model = probing.model("g (optional(float[N]) x) => (bool y) { y = OptionalHasElement(x) }")
    runner = session(model=model)
    with no_warning(), record("samples"):
        answers = [runner.run(None, feed)[0] for feed in ({"x": np.float32([1])}, {"x": None}, {})]
    feeds = list(read_samples("samples", Inputs(model), Path()))
    assert [list(feed) for feed in feeds] == [["x"], [], []]
    assert [runner.run(None, feed)[0] for feed in feeds] == answers == [True, False, False]


@pytest.mark.skipif(not hasattr(onnxruntime.OrtValue, "ortvalue_from_numpy_with_onnx_type"), reason="no way to feed it")
def test_bfloat16_is_saved_as_float32():
    model = probing.model("g (bfloat16[N] x) => (float[N] y) { y = Cast<to = 1>(x) }")
    runner, bits = session(model=model), np.uint16([0x3FC0, 0xC000])
    value = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    with no_warning(), record("samples"):
        runner.run(None, {"x": value})
        binding = runner.io_binding()
        binding.bind_output("y"), binding.bind_ortvalue_input("x", value), runner.run_with_iobinding(binding)
        binding.bind_input("x", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], bits.ctypes.data)
        runner.run_with_iobinding(binding)
    feeds = read_samples("samples", Inputs(model), Path())
    assert [feed["x"].astype(np.float32).tolist() for feed in feeds] == [[1.5, -2]] * 3
