"""Save what an application feeds its models, as samples for calibration and measuring."""

from __future__ import annotations

import hashlib
import os
import random
import re
import threading
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, one_line, warn
from ortquant_fixes.graph.names import Names
from ortquant_fixes.samples.session_hooks import plain_value, watching_runs
from ortquant_fixes.storage.data_files import is_plain_name
from ortquant_fixes.storage.transaction import whole_file


def _as_array(name: str, value: Any, declared: str) -> NDArray[Any]:
    """Convert an array or nested lists to the input's type, which `declared` gives as in `tensor(float)`."""
    element = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)\)?", declared)
    if not element:
        raise OrtQuantError(f"its input {name!r} is a {declared}, and a sample file holds only tensors")
    kind = TensorProto.FLOAT if element[1] == "bfloat16" else TensorProto.DataType.Value(element[1].upper())
    array = np.asarray(value, helper.tensor_dtype_to_np_dtype(kind))
    return array.astype(str) if array.dtype == object else array  # Objects would be pickled.


def _save(path: Path, session: Any, feed: Mapping[str, Any]) -> None:
    declared = {each.name: each.type for each in (*session.get_inputs(), *session.get_overridable_initializers())}
    # Not np.savez, which takes an input named `file` for its own argument.
    with whole_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, given in feed.items():
            if (value := plain_value(given)) is not None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _as_array(name, value, declared[name]), allow_pickle=False)


def model_path(session: Any) -> Path | None:
    """Return the file that a session was opened from, or None for one that was given bytes."""
    path = getattr(session, "_model_path", None)
    return Path(os.path.realpath(path)) if path else None


class _ModelSamples:
    """The saved feeds of one model. Reservoir sampling gives each call the same chance to be among them."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.files: list[Path] = []
        self.calls = 0
        self.failure: str | None = None
        self.unreadable = Counter[str]()  # The runs whose feeds could not be read, by reason.
        self._random = random.Random(0)

    def add(self, session: Any, feed: Mapping[str, Any] | Exception) -> None:
        if isinstance(feed, Exception):
            self.unreadable[one_line(feed).rstrip(".")] += 1
            return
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


class Recorder:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self._given = folder.absolute(), limit, folder
        self.is_on = True
        self.models: dict[object, _ModelSamples] = {}
        self.lock = threading.Lock()
        self._sessions: WeakKeyDictionary[Any, _ModelSamples] = WeakKeyDictionary()
        self._folder_names = Names(())

    def add(self, session: Any, feed: Mapping[str, Any] | Exception) -> None:
        with self.lock:
            if self.is_on:
                if session not in self._sessions:
                    self._sessions[session] = self._model_of(session)
                self._sessions[session].add(session, feed)

    def stop(self) -> None:
        """Stop recording, and warn of what could not be recorded."""
        with self.lock:
            self.is_on = False
        for model in self.models.values():
            if model.failure:
                warn(f"Recording to '{model.folder}' stopped after {len(model.files)} samples: {model.failure}.")
            for reason, _ in model.unreadable.most_common(1):
                count = model.unreadable.total()
                warn(f"{count} of {count + model.calls} runs could not be recorded in '{model.folder}': {reason}.")
        if not self.models:
            warn(f"Nothing was recorded in '{self._given}': the block ran no session. Other processes are not seen.")

    def samples_of(self, model: Path) -> Path | None:
        """Return the folder with the samples of a model file, or None if no run of it was recorded."""
        found = self.models.get(os.path.realpath(model))
        if found is None and any(isinstance(key, bytes) for key in self.models):
            found = self.models.get(hashlib.sha256(model.read_bytes()).digest())
        return found.folder if found and found.files else None

    def _model_of(self, session: Any) -> _ModelSamples:
        """Return the samples that all sessions of this one's model share. Only private attributes name that model."""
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
def record(folder: str | os.PathLike[str], limit: int = 200) -> Iterator[None]:
    """Save the feeds of the `InferenceSession` runs in the block, as `folder/<model's name>/*.npz`.

    Of each model's calls at most `limit` are kept, drawn evenly from the whole run.
    """
    root = Path(folder).absolute()
    if limit < 1:
        raise OrtQuantError(f"The limit is the number of samples to keep per model: give 1 or more, not {limit}.")
    if earlier := next(root.glob("*/[!.]*.npz"), None):
        raise OrtQuantError(f"'{folder}' already holds samples, such as '{earlier}'. Delete them, or choose another.")
    root.mkdir(parents=True, exist_ok=True)
    for draft in root.glob("*/.ortquant-*.npz"):  # Of a recording that was killed.
        draft.unlink(missing_ok=True)
    with recording(Path(folder), limit):
        yield


@contextmanager
def recording(folder: Path, limit: int) -> Iterator[Recorder]:
    """Record into a folder that holds no samples yet, and yield the recorder."""
    folder.mkdir(exist_ok=True)
    recorder = Recorder(folder, limit)
    try:
        with watching_runs(recorder.add):
            yield recorder
    finally:  # A server's block ends with Ctrl-C.
        recorder.stop()
