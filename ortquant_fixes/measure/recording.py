"""Save what an application feeds its models, as samples for calibration and measuring."""

from __future__ import annotations

import functools
import hashlib
import os
import random
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, one_line, warn
from ortquant_fixes.graph.names import Names
from ortquant_fixes.storage.data_files import is_plain_name
from ortquant_fixes.storage.transaction import whole_file


def _as_array(name: str, value: Any, declared: str) -> NDArray[Any]:
    """`run` takes arrays, OrtValues and nested lists. `declared` is the input's type, as in `tensor(float)`."""
    element = re.fullmatch(r"tensor\((\w+)\)", declared)
    if not element:
        raise OrtQuantError(f"its input {name!r} is a {declared}, and a sample file holds only tensors")
    if isinstance(value, onnxruntime.OrtValue):
        value = value.numpy()
    array = np.asarray(value, helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element[1].upper())))
    return array.astype(str) if array.dtype == object else array  # Objects would be pickled.


def _save(path: Path, session: Any, feed: Mapping[str, Any]) -> None:
    declared = {each.name: each.type for each in (*session.get_inputs(), *session.get_overridable_initializers())}
    # Not np.savez, which takes an input named `file` for its own argument.
    with whole_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, value in feed.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _as_array(name, value, declared[name]), allow_pickle=False)


class _ModelSamples:
    """Reservoir sampling: however long the run, each call has the same chance to be among the files."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.files: list[Path] = []
        self.calls = 0
        self.failure: str | None = None
        self._random = random.Random(0)

    def add(self, session: Any, feed: Mapping[str, Any]) -> None:
        path = self.folder / f"{self.calls:06}.npz"
        self.calls += 1
        place = len(self.files) if len(self.files) < self.limit else self._random.randrange(self.calls)
        if place >= self.limit or self.failure:
            return
        try:
            self.folder.mkdir(exist_ok=True)
            _save(path, session, feed)
            if place < len(self.files):
                self.files.pop(place).unlink()
            self.files.append(path)
        except Exception as error:  # Recording must not take the application down.
            self.failure = one_line(error)


class _Recorder:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.is_on = True
        self.models: dict[object, _ModelSamples] = {}
        self.lock = threading.Lock()
        self._sessions: WeakKeyDictionary[Any, _ModelSamples] = WeakKeyDictionary()
        self._folder_names = Names(())

    def add(self, session: Any, feed: Mapping[str, Any]) -> None:
        with self.lock:
            if self.is_on:
                if session not in self._sessions:
                    self._sessions[session] = self._samples_of(session)
                self._sessions[session].add(session, feed)

    def _samples_of(self, session: Any) -> _ModelSamples:
        """Sessions of one model share a folder. onnxruntime has no public way to ask a session for its model."""
        path, content = getattr(session, "_model_path", None), getattr(session, "_model_bytes", None)
        key = os.path.realpath(path) if path else hashlib.sha256(content).digest() if content else session
        if key not in self.models:
            stem = Path(path).stem if path else ""
            wanted = stem if is_plain_name(stem) else "model"
            # Some file systems take names that differ only in case for one.
            suffix = self._folder_names.fresh(wanted.lower()).removeprefix(wanted.lower())
            self.models[key] = _ModelSamples(self.folder / (wanted + suffix), self.limit)
        return self.models[key]


@contextmanager
def _watching_runs(recorder: _Recorder) -> Iterator[None]:
    owner = onnxruntime.InferenceSession
    original, is_inherited = owner.run, "run" not in vars(owner)

    @functools.wraps(original)
    def run(self: Any, output_names: Any, input_feed: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(self, output_names, input_feed, *args, **kwargs)
        recorder.add(self, input_feed)  # Afterwards, as a feed that the model refuses is no sample.
        return results

    owner.run = run
    try:
        yield
    finally:
        with recorder.lock:
            recorder.is_on = False
        if owner.run is run:  # If someone has wrapped it since, it stays, and only passes calls on.
            if is_inherited:
                del owner.run
            else:
                owner.run = original


@contextmanager
def record(folder: str | os.PathLike[str], limit: int = 200) -> Iterator[None]:
    """Save the feeds of the `InferenceSession.run` calls in the block, as `folder/<model's name>/*.npz`.

    Of each model's calls at most `limit` are kept, drawn evenly from the whole run.
    """
    root = Path(folder).absolute()
    if limit < 1:
        raise OrtQuantError(f"The limit is the number of samples to keep per model: give 1 or more, not {limit}.")
    if earlier := next(root.glob("*/*.npz"), None):
        raise OrtQuantError(f"'{folder}' already holds samples, such as '{earlier}'. Delete them, or choose another.")
    root.mkdir(parents=True, exist_ok=True)
    recorder = _Recorder(root, limit)
    with _watching_runs(recorder):
        yield
    for model in recorder.models.values():
        if model.failure:
            warn(f"Recording to '{model.folder}' stopped after {len(model.files)} samples: {model.failure}.")
    if not recorder.models:
        warn(
            f"Nothing was recorded in '{folder}': the block made no InferenceSession.run call. "
            "Runs with IO binding or in other processes are not seen."
        )
