"""Run a user's application on a folder of models, and score its answers against those of the float models."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import math
import os
import pickle
import time
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ortquant_fixes.accuracy.pairing import as_array
from ortquant_fixes.accuracy.reference import Reference
from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.bounds import LEAST_SAMPLES, Losses, Shares
from ortquant_fixes.measure.evaluation import Evaluation, Evaluator
from ortquant_fixes.measure.metrics import METRICS
from ortquant_fixes.measure.results import ChangedAnswer
from ortquant_fixes.measure.targets import Observation, Target
from ortquant_fixes.measure.tasks.text import Text, edit_distance
from ortquant_fixes.measure.timing import LEAST_PAIRS, Speed
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.sessions import Feed
from ortquant_fixes.samples.inputs import Sample
from ortquant_fixes.samples.recording import model_path
from ortquant_fixes.samples.session_hooks import watching_runs
from ortquant_fixes.samples.sources import Samples
from ortquant_fixes.samples.user_code import blaming, load_name
from ortquant_fixes.storage.overwrites import split_loader

AppSource = Callable[[Path], Callable[[Any], Any]] | str | os.PathLike[str]
Answers = dict[int, Any]  # By the number of the input.
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 10, 300


def _named_function(source: Any, flag: str) -> Any:
    if not isinstance(source, (str, os.PathLike)):
        return source
    if function := split_loader(source):
        return load_name(*function)
    raise OrtQuantError(f"With an application, {flag} names a function of yours as file.py:function, not '{source}'.")


def _identity(value: Any) -> Hashable:
    """Return a key that repeated inputs share. An input that cannot be pickled counts as unique."""
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()
    except Exception:  # Each type refuses in its own way.
        return object()


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # As for an open file.
        return value


def _plain(answer: Any) -> Any:
    """Return a copy of an answer that consists of dicts, lists, tuples and arrays, where it can."""
    if isinstance(answer, Mapping):
        return {key: _plain(value) for key, value in answer.items()}
    if isinstance(answer, (list, tuple)):
        return (list if isinstance(answer, list) else tuple)(map(_plain, answer))
    if dataclasses.is_dataclass(answer):
        return {field.name: _plain(getattr(answer, field.name)) for field in dataclasses.fields(answer)}
    if hasattr(answer, "detach"):  # A tensor of PyTorch.
        return answer.detach().cpu().numpy()
    return np.asarray(answer) if hasattr(answer, "__array__") else answer


def _leaves(answer: Any) -> Iterator[Any]:
    """Yield the strings, numbers and other single values of a plain answer, in their order."""
    if isinstance(answer, np.ndarray):
        yield from answer.ravel().tolist()
    elif isinstance(answer, (dict, list, tuple)):
        for item in (answer[key] for key in sorted(answer, key=str)) if isinstance(answer, dict) else answer:
            yield from _leaves(item)
    else:
        yield answer


def _holds(answer: Any, kind: type) -> bool:
    if isinstance(answer, np.ndarray) and answer.dtype != object:
        return isinstance(answer.item(0), kind) if answer.size else False
    if isinstance(answer, (dict, list, tuple)):
        return any(_holds(item, kind) for item in (answer.values() if isinstance(answer, dict) else answer))
    return any(isinstance(leaf, kind) for leaf in _leaves(answer))


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return bool(first == second)


def _words(text: str) -> list[str]:
    """Split a text into words, without their case and the punctuation around them. A minus sign stays."""
    marks = "".join({each for each in text if unicodedata.category(each).startswith("P")})
    words = (word.rstrip(marks).lstrip(marks.replace("-", "")) for word in text.casefold().split())
    return [word for word in words if word]


def _units(answer: Any, by_word: bool) -> list[Any]:
    """Return the words or characters of an answer's strings, or its tokens if it has no string."""
    leaves = list(_leaves(answer))
    if not (texts := [leaf for leaf in leaves if isinstance(leaf, str)]):
        return [leaf for leaf in leaves if isinstance(leaf, int)]
    return _words(" ".join(texts)) if by_word else list(" ".join(texts))


def answer_loss(metric: str, expected: Any, actual: Any) -> tuple[float, float]:
    """Return the errors in a plain answer by `wer`, `text`, `equal` or `top1`, and how many units were scored."""
    if metric == "top1":  # Only the labels count, and not the scores beside them.
        expected, actual = (
            [leaf for leaf in _leaves(side) if not isinstance(leaf, float)] for side in (expected, actual)
        )
    if metric not in ("wer", "text"):
        return float(not _are_equal(expected, actual)), 1
    codes: dict[Any, int] = {}
    first, second = (
        np.array([codes.setdefault(unit, len(codes)) for unit in _units(side, metric == "wer")], int)
        for side in (expected, actual)
    )
    return edit_distance(first, second), len(first) if metric == "wer" else max(len(first), len(second))


def answer_losses(metric: str, expected: Iterable[Any], actual: Iterable[Any]) -> Losses:
    loss, weight = np.array([answer_loss(metric, *pair) for pair in zip(expected, actual, strict=True)], np.float64).T
    if metric not in ("wer", "text"):
        return Losses(loss, weight, are_counts=True)
    if metric == "wer":
        return Shares(loss, weight, largest_share=math.inf)
    return Shares(loss, weight, unseen_share=Text.UNSEEN_SHARE)


def _arrays(answer: Any, name: str = "answer") -> Iterator[tuple[str, Any]]:
    """Yield the numeric parts of a plain answer by name, as if they were the outputs of a model."""
    if isinstance(answer, list) and answer and all(isinstance(item, dict) for item in answer):
        answer = {key: [item.get(key) for item in answer] for key in answer[0]}
    if isinstance(answer, tuple) and not all(map(np.isscalar, answer)):
        answer = dict(enumerate(answer))
    if isinstance(answer, dict) and not all(isinstance(value, float) for value in answer.values()):
        for key, item in answer.items():
            yield from _arrays(item, f"{name}.{key}")
    elif (array := _as_array(answer)).dtype.kind in "biuf":
        yield name, array


def _as_array(value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return as_array(value)
    items = [_as_array(item) for item in value]
    return np.stack(items) if len({item.shape for item in items}) == 1 else as_array(items)


class _Replay:
    """Stands in for a session, and returns the arrays of stored answers. A feed holds the number of the input."""

    def __init__(self, answers: Answers, names: Sequence[str]) -> None:
        self.answers, self.names = answers, list(names)

    def run(self, feed: Feed, names: Sequence[str] | None = None, *_: Any) -> dict[str, Any]:
        found = dict(_arrays(_plain(self.answers[int(feed["number"])])))
        return {name: found.get(name, np.empty(0)) for name in names or self.names}


class _ReplayedReference(Reference):
    """Presents the float answers as the outputs of a model, so that every metric for arrays applies to them."""

    def __init__(self, answers: Answers, weights: Weights, outputs: Sequence[str] | None) -> None:
        arrays = sorted((each for a in answers.values() for each in _arrays(_plain(a))), key=lambda each: each[1].size)
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in sorted(dict(arrays).items())
        ]
        if not infos:
            raise OrtQuantError("The application's answers hold no numbers. Use the target wer, text or equal.")
        self._replay = _Replay(answers, [info.name for info in infos])
        super().__init__(ModelProto(graph=helper.make_graph([], "answers", [], infos)), weights, outputs)

    @cached_property
    def runner(self) -> Any:
        return self._replay


def _numbered(numbers: Iterable[int]) -> Samples:
    def loader(number: int) -> Callable[[], Sample]:
        return lambda: Sample({"number": np.array(number)}, None, f"Input {number}")

    return Samples({number: loader(number) for number in numbers})


class Application:
    """The user's `load` function and inputs. `expected` collects the answers of the float models in `folder`."""

    def __init__(
        self, app: AppSource, data: Any, folder: Path, target: Target | None, outputs: Sequence[str] | None
    ) -> None:
        self.folder, self.target, self.outputs = folder, target, outputs
        self.inputs: list[Any] = []
        self.expected: Answers = {}
        self.notes: list[str] = []
        self.assumptions: list[str] = []
        self._seen: set[Hashable] = set()
        self._load = _named_function(app, "--app")
        if not callable(self._load):
            raise OrtQuantError("The application must be a function that takes a folder, and returns a function.")
        if data is None:
            raise OrtQuantError("An application needs inputs. Give them with --data, as file.py:function.")
        self.numbers = self.add_inputs(data)

    def add_inputs(self, data: Any) -> list[int]:
        """Read more inputs, and return the numbers of those that repeat no earlier one."""
        data, first, numbers = _named_function(data, "--data"), len(self.inputs), []
        with blaming("The data"):
            items = data() if callable(data) else data
            if isinstance(items, (Mapping, str, bytes)) or not hasattr(items, "__getitem__") | isinstance(
                items, Iterable
            ):
                raise OrtQuantError(f"The data is a {type(items).__name__}. Give a list of the application's inputs.")
            self.inputs += map(_copied, items)
        for number in range(first, len(self.inputs)):
            if (key := _identity(self.inputs[number])) not in self._seen:
                self._seen.add(key)
                numbers.append(number)
        if len(self.inputs) == first:
            raise OrtQuantError("The data holds no inputs for the application.")
        if repeats := len(self.inputs) - first - len(numbers):
            self.notes.append(f"{repeats} inputs repeat others, and were left out.")
        return numbers

    def _open(self, folder: Path) -> Callable[[int], tuple[Any, float]]:
        """Load a folder. Return a function from an input's number to its answer and the seconds that it took."""
        models = "the float models" if folder is self.folder else "the quantized models"
        with blaming(f"The application, while loading {models},"):
            function = self._load(folder)
        if not callable(function):
            raise OrtQuantError(
                f"The application's load function returned a {type(function).__name__}. It must return a function "
                "from one input to its answer."
            )

        def answer(number: int) -> tuple[Any, float]:
            given, start = _copied(self.inputs[number]), time.perf_counter()
            with blaming(f"The application, on input {number} (counting from 0) with {models},"):
                result = function(given)
                result = list(result) if isinstance(result, Iterator) else result
            seconds = max(time.perf_counter() - start, 1e-9)
            return _copied(result), seconds  # The application may reuse its buffers.

        return answer

    @cached_property
    def _float(self) -> Callable[[int], tuple[Any, float]]:
        return self._open(self.folder)

    def _open_other(self, folder: Path, number: int) -> Callable[[int], tuple[Any, float]]:
        """Load quantized models and run one input. Refuse a `load` that ignores its folder, as it would pass any."""
        answer, paths = self._open(folder), set[Path | None]()
        with watching_runs(lambda session, _feed: paths.add(model_path(session))):
            answer(number)
        theirs, floats = ({path.resolve() for path in root.rglob("*")} for root in (folder, self.folder))
        if paths and paths <= floats - theirs:
            raise OrtQuantError(
                f"The application ran the float models in '{self.folder}' although it was given another folder. "
                "Let the load function open the models in the folder that it gets."
            )
        return answer

    def run_float(self, numbers: Sequence[int], deadline: float, least: int) -> tuple[list[int], float]:
        """Collect float answers until the deadline. Return the numbers that were run, and the seconds that one took."""
        seconds: list[float] = []
        for number in progress(numbers, "Running the float application"):
            if len(seconds) >= least and time.monotonic() > deadline:
                break
            self.expected[number], took = self._float(number)
            seconds.append(took)
        return list(numbers[: len(seconds)]), float(np.mean(seconds))

    def note_randomness(self, number: int) -> None:
        if not _are_equal(_plain(self._float(number)[0]), _plain(self.expected[number])):
            self.notes.append(
                f"The float application gave two different answers to input {number}. Such differences count as "
                "errors of the quantized models, so turn off sampling, or seed it for each input."
            )

    def run(self, folder: Path, numbers: Sequence[int]) -> Answers:
        answer = self._open_other(folder, numbers[0])
        return {number: answer(number)[0] for number in progress(numbers, "Running the quantized application")}

    def run_in_turns(self, folder: Path, numbers: Sequence[int], deadline: float) -> tuple[Answers, Speed]:
        """Run each input on the float and the quantized models in turn, so that a busy machine slows both alike."""
        answer, actual, ratios = self._open_other(folder, numbers[0]), Answers(), list[float]()
        for number in progress(list(islice(cycle(numbers), max(len(numbers), LEAST_PAIRS))), "Judging the answers"):
            if len(actual) >= LEAST_SAMPLES and time.monotonic() > deadline:
                self.notes.append(f"The time limit left {len(numbers) - len(actual)} held-out inputs unjudged.")
                break
            (self.expected[number], before), (actual[number], after) = self._float(number), answer(number)
            ratios.append(before / after)
        return actual, Speed.of(ratios)

    def _metric_of_whole_answers(self, expected: Sequence[Any]) -> str | None:
        """Return the metric's name if the answers are scored as a whole, and None if they are scored as arrays."""
        if all(each is None for each in expected):
            raise OrtQuantError("The application's function returns None for every input. Let it return its answer.")
        has_text, has_floats = (any(_holds(each, kind) for each in expected) for kind in (str, float))
        name = self.target.name if self.target and not self.target.own else None
        if name is None:
            return "wer" if has_text else None if has_floats else "equal"
        if name == "equal" and has_floats:
            raise OrtQuantError(
                "The application's answers hold floats, which quantization always changes a little. Return only the "
                "decision, or use a target such as top1 or cosine."
            )
        if name == "top1" and has_text:
            return "top1"
        if name not in ("wer", "text", "equal") or (name == "text" and has_floats and not has_text):
            return None
        if name != "equal" and not any(_units(each, name == "wer") for each in expected):
            raise OrtQuantError(
                f"The target {name} needs answers with text or tokens, and those of the float application have none. "
                "Check that the function returns its answer, or choose another target."
            )
        return name

    def _own_losses(self, actual: Answers) -> Losses:
        assert self.target and self.target.own
        own = self.target.own
        seen = [Observation(self.expected[n], actual[n], Sample(self.inputs[n], None, f"Input {n}")) for n in actual]
        with blaming(f"The metric {own.name}"):
            if not own.extras and own.needs_all([dataclasses.replace(each, actual=each.expected) for each in seen]):
                raise OrtQuantError(
                    f"The metric {own.name} depends on the order or the number of the answers, so it can get no "
                    "confidence bound. Let it take the inputs as the argument `feeds`, and look up its labels by those."
                )
            return own.losses(seen)

    def evaluate(self, actual: Answers, weights: Weights, final: bool = False) -> Evaluation:
        """Score answers against float's by the target. The `final` evaluation also has the other metrics that fit."""
        if self.target and self.target.own:
            losses = self._own_losses(actual)
            return Evaluation(len(actual), [losses], {"answer": {self.target.name: self.target.score(losses.mean)}})
        sides = [[_plain(answers[number]) for number in actual] for answers in (self.expected, actual)]
        if name := self._metric_of_whole_answers(sides[0]):
            shown = dict.fromkeys([name, "equal"] if not any(_holds(each, float) for each in sides[0]) else [name])
            found = {each: answer_losses(each, *sides) for each in shown}
            scores: dict[str, float | None] = {each: METRICS[each].score(found[each].mean) for each in found}
            return Evaluation(len(actual), [found[name]], {"answer": scores})
        reference = _ReplayedReference({number: self.expected[number] for number in actual}, weights, self.outputs)
        evaluator, samples = Evaluator(reference, self.target, self.outputs), _numbered(actual)
        evaluator.require_judgeable(samples)
        has_text = any(_holds(each, str) for each in sides[0])
        self.assumptions = [*evaluator.layout.assumptions, *["The strings in the answers are not judged."] * has_text]
        replay: Any = _Replay(actual, reference.runner.names)
        return evaluator.evaluate(replay, samples, final)

    def changed_answers(self, actual: Answers) -> list[ChangedAnswer]:
        """Return the answers that changed most, where they are text or labels."""
        found = []
        for number in actual:
            sides = _plain(self.expected[number]), _plain(actual[number])
            if (_holds(sides[0], str) or not _holds(sides[0], float)) and not _are_equal(*sides):
                texts = (str(side)[:_SHOWN_CHARACTERS] for side in sides)
                found.append((answer_loss("wer", *sides)[0], ChangedAnswer(number, *texts)))
        return [each for _, each in sorted(found, key=lambda each: -each[0])[:_SHOWN_ANSWERS]]
