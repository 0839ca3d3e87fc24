"""See the feed of each session run in this process, whichever way onnxruntime is asked to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime

from ortquant_fixes.errors import OrtQuantError

# Gets the session, and the feed of a run that succeeded or else the reason why that feed cannot be read.
Listener = Callable[[Any, Mapping[str, Any] | Exception], None]
# These copy an input from the host's memory when it is bound, after which that memory may be freed.
_WITH_OWN_MEMORY = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "Dml", "CANN", "WebGpu")


def _copy(value: Any) -> Any:
    """Of an array, or of an OrtValue on any device."""
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def _read_buffer(session: Any, device_type: str, device_id: int, element_type: Any, shape: Any, pointer: int) -> Any:
    """onnxruntime does the reading, as it knows each device: it copies a bound output even if nothing has run."""
    if 0 in shape:  # There may be no buffer at all. The type is set when the array is saved.
        return np.zeros(shape)
    if device_type == "cpu" and session.get_providers()[0].startswith(_WITH_OWN_MEMORY):
        raise OrtQuantError("a pointer to the host's memory may be stale in a session on a GPU. Use bind_cpu_input")
    binding = session.io_binding()
    output = next((each.name for each in session.get_outputs() if each.type.startswith("tensor")), "")
    binding.bind_output(output, device_type, device_id, element_type, shape, pointer)
    return np.array(binding.copy_outputs_to_cpu()[0])


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # Watching must not take the application down.
        return error


@contextmanager
def _wrapped(owner: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    original, is_inherited, is_on = getattr(owner, name), name not in vars(owner), True

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, self)
        return around(proceed, self, *args, **kwargs) if is_on else proceed(*args, **kwargs)

    setattr(owner, name, method)
    try:
        yield
    finally:
        is_on = False
        if getattr(owner, name) is method:  # If someone has wrapped it since, it stays, and only passes calls on.
            delattr(owner, name) if is_inherited else setattr(owner, name, original)


class _Watcher:
    """Each public method goes around onnxruntime's of the same name, and has its parameters."""

    def __init__(self, listener: Listener) -> None:
        self._tell = listener
        # For each input of a binding, what reads it, given the session. Its memory may change until the run.
        self._readers: WeakKeyDictionary[Any, dict[str, Callable[[Any], Any]]] = WeakKeyDictionary()

    def run(self, proceed: Any, session: Any, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any) -> Any:
        results = proceed(output_names, input_feed, *args, **kwargs)
        self._tell(session, input_feed)
        return results

    def run_with_ort_values(
        self, proceed: Any, session: Any, output_names: Any, input_dict_ort_values: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self.run(proceed, session, output_names, input_dict_ort_values, *args, **kwargs)

    def run_async(
        self, proceed: Any, session: Any, output_names: Any, input_feed: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> Any:
        feed = _attempt(lambda: {name: _copy(value) for name, value in input_feed.items()})

        def finish(results: Any, user_data: Any, error: str) -> Any:
            if not error:
                self._tell(session, feed)
            return callback(results, user_data, error)

        return proceed(output_names, input_feed, finish, *args, **kwargs)

    def run_with_ortvaluevector(
        self, proceed: Any, session: Any, run_options: Any, feed_names: Any, feeds: Any, *args: Any, **kwargs: Any
    ) -> Any:
        feed = _attempt(lambda: {name: _copy(value) for name, value in zip(feed_names, feeds, strict=True)})
        results = proceed(run_options, feed_names, feeds, *args, **kwargs)
        self._tell(session, feed)
        return results

    def run_with_iobinding(self, proceed: Any, session: Any, iobinding: Any, *args: Any, **kwargs: Any) -> Any:
        feed = _attempt(lambda: self._bound_feed(session, iobinding))  # First, as an output may overwrite an input.
        results = proceed(iobinding, *args, **kwargs)
        self._tell(session, feed)
        return results

    def _bound_feed(self, session: Any, binding: Any) -> dict[str, Any]:
        readers = self._readers.get(binding, {})
        for each in session.get_inputs():
            if each.name not in readers and not each.type.startswith("optional"):
                raise OrtQuantError(f"the input {each.name!r} was bound before the block. Bind it inside")
        return {name: read(session) for name, read in readers.items()}

    def bind_cpu_input(self, proceed: Any, binding: Any, name: str, arr_on_cpu: Any) -> None:
        proceed(name, arr_on_cpu)
        array = np.asarray(arr_on_cpu, order="C")  # Like onnxruntime, this copies only what is not contiguous.
        self._readers.setdefault(binding, {})[name] = lambda _: _copy(array)

    def bind_ortvalue_input(self, proceed: Any, binding: Any, name: str, ortvalue: Any) -> None:
        proceed(name, ortvalue)
        self._readers.setdefault(binding, {})[name] = lambda _: _copy(ortvalue)

    def bind_input(
        self,
        proceed: Any,
        binding: Any,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        proceed(name, device_type, device_id, element_type, shape, buffer_ptr)
        buffer = device_type, device_id, element_type, list(shape), buffer_ptr
        self._readers.setdefault(binding, {})[name] = lambda session: _read_buffer(session, *buffer)

    def clear_binding_inputs(self, proceed: Any, binding: Any) -> None:
        proceed()
        self._readers.pop(binding, None)


@contextmanager
def watching_runs(listener: Listener) -> Iterator[None]:
    watcher = _Watcher(listener)
    with ExitStack() as stack:
        for owner in (onnxruntime.InferenceSession, onnxruntime.IOBinding):
            for name in vars(_Watcher):
                if not name.startswith("_") and hasattr(owner, name):
                    stack.enter_context(_wrapped(owner, name, getattr(watcher, name)))
        yield
