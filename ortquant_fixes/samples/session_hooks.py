"""See the feed of each session run in this process, whichever way onnxruntime is asked to run."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto
from onnxruntime.capi import onnxruntime_inference_collection as python_api

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.patching.foreign import IS_COPY, own_function

# Gets the session, and the feed of a run that succeeded or else the reason why that feed cannot be read.
Listener = Callable[[Any, Mapping[str, Any] | Exception], None]
# These copy an input from the host's memory when it is bound, after which that memory may be freed.
_WITH_OWN_MEMORY = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "Dml", "CANN", "WebGpu")


def _from_bfloat16(bits: Any) -> Any:
    """Return float32, which holds each bfloat16 exactly. numpy has no such type."""
    return np.array(np.asarray(bits).astype(np.uint32) << np.uint32(16), np.uint32).view(np.float32)


def plain_value(value: Any) -> Any:
    """Return an OrtValue's array, or None for an optional input without a value. Anything else comes back as it is."""
    if not hasattr(value, "has_value"):
        return value
    if not value.has_value():
        return None
    if value.data_type() == "tensor(bfloat16)" and value.device_name().lower() == "cpu":
        memory = ctypes.string_at(value.data_ptr(), 2 * math.prod(value.shape()))
        return _from_bfloat16(np.frombuffer(memory, np.uint16).reshape(value.shape()))
    return value.numpy()


def _copy(value: Any) -> Any:
    """Copy an array, or an OrtValue on any device."""
    return None if (plain := plain_value(value)) is None else np.array(plain)


def _read_buffer(session: Any, device_type: str, device_id: int, element_type: Any, shape: Any, pointer: int) -> Any:
    """Read a buffer on any device, by binding it as an output, which onnxruntime copies even if nothing has run."""
    if 0 in shape:  # There may be no buffer at all. The type is set when the array is saved.
        return np.zeros(shape)
    if device_type == "cpu" and session.get_providers()[0].startswith(_WITH_OWN_MEMORY):
        raise OrtQuantError("a pointer to the host's memory may be stale in a session on a GPU. Use bind_cpu_input")
    if isinstance(element_type, int) and element_type == TensorProto.BFLOAT16:
        return _from_bfloat16(_read_buffer(session, device_type, device_id, np.uint16, shape, pointer))
    binding = session.io_binding()
    output = next((each.name for each in session.get_outputs() if each.type.startswith("tensor")), "")
    binding.bind_output(output, device_type, device_id, element_type, shape, pointer)
    return np.array(binding.copy_outputs_to_cpu()[0])


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception as error:  # Watching must not take the application down.
        return error


def _trampoline(*args: Any, _ortquant_fixes_watch: Any = None, **kwargs: Any) -> Any:
    return _ortquant_fixes_watch(*args, **kwargs)


@contextmanager
def _wrapped(method: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Route the calls of a method through `around`.

    Its code is swapped, as a new attribute of the class would miss a `run = session.run` from before the block.
    """
    code, keywords, is_on = method.__code__, method.__kwdefaults__, True
    original = FunctionType(code, method.__globals__, method.__name__, method.__defaults__)
    original.__kwdefaults__, original.__annotations__ = keywords, method.__annotations__
    setattr(original, IS_COPY, True)

    def watch(self: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original, self)
        return around(proceed, self, *args, **kwargs) if is_on else proceed(*args, **kwargs)

    # In this order, as other threads may be calling the method.
    method.__kwdefaults__ = {**(keywords or {}), "_ortquant_fixes_watch": watch}
    method.__code__ = ours = _trampoline.__code__.replace(co_name=code.co_name)
    is_first = vars(method).setdefault("__wrapped__", original) is original  # `inspect` reads the signature there.
    try:
        yield
    finally:
        is_on = False
        if method.__code__ is ours:  # If someone has swapped it since, it stays, and only passes calls on.
            method.__code__, method.__kwdefaults__ = code, keywords
            if is_first:
                del method.__wrapped__


class _Watcher:
    """Reports the feeds of runs. Each public method wraps onnxruntime's method of the same name and parameters."""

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
        for owner in ("Session", "IOBinding"):
            for name in vars(_Watcher):
                is_watched = not name.startswith("_") and hasattr(getattr(python_api, owner), name)
                if is_watched and (method := own_function(python_api, f"{owner}.{name}")):
                    stack.enter_context(_wrapped(method, getattr(watcher, name)))
        yield
