"""Quantize a folder of models. With an application, its answers decide which file gets more precision.

Each file starts with the most accurate of its fast recipes. While the answers fall short of the target, the application
is run with one quantized file at a time, and the search goes on for the file that causes the most loss.
"""

from __future__ import annotations

import math
import random
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from ortquant_fixes.accuracy.ruin import GOOD, RUINED
from ortquant_fixes.errors import OrtQuantError, collecting, listing
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure import comparison
from ortquant_fixes.measure.answers import Application, AppSource
from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.results import CandidateSummary, CompareResult, Comparison, QuantizeResult
from ortquant_fixes.measure.timing import Loaded
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.samples.recording import recording
from ortquant_fixes.search.candidates import CandidateRunner, Clock
from ortquant_fixes.search.int8_storage import int8_readers
from ortquant_fixes.search.profiles import SPEED
from ortquant_fixes.search.recipes import COMPENSATE, Recipe
from ortquant_fixes.search.search import MADE_UP, NOTHING_QUANTIZED, ChosenModel, Goal, Search, judge_cost
from ortquant_fixes.search.strategy import Candidate, Strategy, confirm
from ortquant_fixes.storage.folders import ModelFolder, require_replaceable, whole_folder

_RECORDED_SAMPLES, _MOST_SELECTION, _LEAST_SELECTION = 32, 64, 4
_FIRST_RECIPES = 3  # The profiles list the fast ones first.
_LEAST_GAIN, _WANTED_GAIN = 1.3, 4  # The factors by which a further version of a model lowers its damage.
_RISK_TAKEN = 1.3  # Standard deviations of a forecast's margin, which a safer folder to fall back on makes up for.
_UNCHANGED = "copied as it is"


class _Model:
    """One file of the folder. `choice` is its current version, or None for the file as it is."""

    def __init__(self, name: Path, goal: Goal, weights: Weights) -> None:
        self.name, self.goal, self.weights = name, goal, weights
        self.search = Search(replace(goal, source=goal.source / name, target=None, outputs=None), weights)
        self.choice: ChosenModel | None = None
        self.is_made_up = False
        self._candidate: Candidate | None = None
        self._runner: CandidateRunner | None = None
        self._recipes: list[Recipe] = []

    @property
    def damage(self) -> float:
        return self._candidate.loss if self._candidate else math.inf

    def start(self, recorded: Path | None, seconds: float) -> None:
        """Make the first version, from the recorded samples if there are any. A quantized file stays as it is."""
        graph = self.search.original.model.graph
        if heavy_nodes(graph)[0] or int8_readers(graph):
            return
        if recorded is None:
            choice = self.search.build_without_samples()
            self.choice, self.is_made_up = choice if self.search.is_quantized(choice) else None, True
            return
        self._runner, self._recipes = self.search.for_recorded(recorded, Clock(time.monotonic(), seconds))
        if self.goal.objective == SPEED and "bits" not in self.goal.pinned:  # Compensation takes minutes a model.
            self._recipes = [each for each in self._recipes if COMPENSATE not in each.passes] or self._recipes
        strategy = Strategy(self._runner, GOOD, self.goal.objective)
        strategy.run(self._recipes[:_FIRST_RECIPES], refines=False)
        if not strategy.has_usable(self.goal.objective == SPEED):
            strategy.run(self._recipes)
        if not strategy.tried:
            raise self._runner.failures[0][1]
        self._take(strategy.best())

    def _take(self, candidate: Candidate) -> None:
        assert self._runner
        self._candidate = candidate
        self.choice = ChosenModel(candidate.recipe, self._runner.built[candidate]) if candidate.is_quantized else None

    def improve(self, seconds: float) -> None:
        """Move to a more accurate version. The last one is the float file."""
        if self._runner is None:
            is_last = self.choice is None or self.choice.recipe.weights_only
            choice = None if is_last else self.search.build_without_samples(weights_only=True)
            self.choice = choice if choice and choice.recipe.weights_only else None
            return
        self._runner.go_on_until(time.monotonic() + seconds)
        # The fast recipes come first, so for speed the first that is accurate enough will do.
        objective = None if self.goal.objective == SPEED else self.goal.objective
        strategy = Strategy(self._runner, min(self.damage, 1e6) / _WANTED_GAIN, objective)
        strategy.run(self._recipes)
        found = [strategy.best()] if strategy.tried else []
        self._runner.go_on_until(math.inf)  # Weight-only takes only seconds, and is a quarter of the float file's size.
        fallbacks = (self._runner.attempt(each) for each in self._recipes if each.weights_only)
        better = (each for each in chain(found, fallbacks) if each and each.loss * _LEAST_GAIN < self.damage)
        if candidate := next(better, None):
            self._take(candidate)
        else:
            self.choice = None


_Choices = Mapping[Path, ChosenModel | None]


@dataclass
class _Attempt:
    """A version of each model, and the application's loss with them on the selection inputs."""

    choices: _Choices
    evaluation: Evaluation


class FolderSearch:
    def __init__(self, goal: Goal, weights: Weights) -> None:
        self.goal, self.weights = goal, weights
        require_replaceable(goal.destination, goal.source)
        self.folder = ModelFolder.read(goal.source)
        self.models = {name: _Model(name, goal, weights) for name in self.folder.models}
        self.notes: list[str] = []
        self._attempts: list[_Attempt] = []
        self._evaluations: dict[tuple[Path, ...], Evaluation] = {}

    def _choices(self) -> _Choices:
        return {name: model.choice for name, model in self.models.items()}

    def _write(self, choices: _Choices, folder: Path) -> None:
        self.folder.copy_others(folder)
        for name in (name for name in self.models if not choices.get(name)):
            self.folder.copy_model(name, folder)
        for name, choice in choices.items():
            if choice:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                self.models[name].search.save(choice, folder / name)

    @contextmanager
    def _on_trial(self, choices: _Choices) -> Iterator[Path]:
        """Yield a fresh folder with these versions, so that nothing which the application caches there is stale."""
        (folder := self.weights.new_path("")).mkdir()
        try:
            with collecting():
                self._write(choices, folder)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _evaluate(self, app: Application, choices: _Choices, numbers: Sequence[int]) -> Evaluation:
        key = tuple(choice.built.path for choice in choices.values() if choice)
        if key not in self._evaluations:
            with self._on_trial(choices) as folder:
                self._evaluations[key] = app.evaluate(app.run(folder, numbers), self.weights)
        return self._evaluations[key]

    def _start(self, recorded: Mapping[Path, Path], seconds: float) -> None:
        end = time.monotonic() + seconds
        for done, (name, model) in enumerate(progress(self.models.items(), "Quantizing model")):
            try:
                model.start(recorded.get(name), max(end - time.monotonic(), 1e-3) / (len(self.models) - done))
            except OrtQuantError as error:
                raise OrtQuantError(f"'{self.goal.source / name}' could not be quantized. {error}") from error

    def without_application(self) -> QuantizeResult:
        self._start({}, self.goal.clock.limit)
        facts = self._describe(choices := self._choices())
        count = sum(choice is not None for choice in choices.values())
        text = (
            f"Quantized {count} of {len(choices)} models. {MADE_UP.replace('samples with --data', '--app and --data')}"
        )
        return self._finish(
            choices, CompareResult(ok=bool(count), verdict=text if count else NOTHING_QUANTIZED, comparison=facts)
        )

    def _split(self, app: Application, eval_data: Any) -> tuple[list[int], list[int]]:
        """Return the numbers of the inputs that calibrate and choose, and of those that only the verdict sees."""
        order = random.Random(0).sample(app.numbers, len(app.numbers))
        if eval_data is not None:
            if held_out := app.add_inputs(eval_data):
                return order[:_MOST_SELECTION], held_out
            self.notes.append("The evaluation data only repeats the data, so the data was split instead.")
        count = min(max(len(order) // 3, 1), _MOST_SELECTION)
        return order[:count], order[count:] or order

    def with_application(self, source: AppSource, data: Any, eval_data: Any) -> QuantizeResult:
        goal, clock = self.goal, self.goal.clock
        app = Application(source, data, goal.source, goal.target, goal.outputs)
        wanted, held_out = self._split(app, eval_data)
        with collecting() as notes, recording(self.weights.new_path(""), _RECORDED_SAMPLES) as recorder:
            selection, seconds = app.run_float(wanted, time.monotonic() + clock.limit / 12, _LEAST_SELECTION)
        app.evaluate({number: app.expected[number] for number in selection}, self.weights)  # Refuses an unfit target.
        app.note_randomness(selection[0])
        recorded = {name: path for name in self.models if (path := recorder.samples_of(goal.source / name))}
        self.notes += notes if recorded else []
        deadline = clock.end - min(2 * seconds * (len(held_out) + 2), clock.limit / 3)
        self._start(recorded, (deadline - time.monotonic()) * (0.6 if goal.target else 1))
        for model in () if goal.target else self.models.values():  # With a target, the answers decide instead.
            while model.choice and not model.is_made_up and model.damage > RUINED:
                model.improve((deadline - time.monotonic()) / 2)
        finalists = self._search(app, selection, len(held_out), deadline) if goal.target else [self._choices()]
        if made_up := [repr(name.as_posix()) for name, model in self.models.items() if model.is_made_up]:
            self.notes.append(f"No run of {listing(made_up)} was recorded, so made-up inputs took the samples' place.")
        runs = {}

        def evaluate(choices: _Choices) -> Evaluation:
            with self._on_trial(choices) as folder:
                runs[id(choices)] = app.run_in_turns(folder, held_out, clock.end)
            return app.evaluate(runs[id(choices)][0], self.weights, final=True)

        if time.monotonic() + 4 * seconds * len(held_out) > clock.end:
            del finalists[:-1]
        if goal.target:
            choices, evaluation = confirm(finalists, finalists[-1], evaluate, goal.target, clock.end)
        else:
            choices, evaluation = finalists[0], evaluate(finalists[0])
        facts, (actual, speed) = self._describe(choices), runs[id(choices)]
        is_timed = goal.profile.hardware.is_timed
        comparison.add_answers(facts, app, actual, evaluation, speed if is_timed else None)
        if goal.target:
            found = comparison.judge_model(goal.target, evaluation, facts, is_held_out=held_out[0] not in selection)
            found = judge_cost(found, facts, goal.objective, speed if is_timed else None, any(choices.values()))
            result = comparison.result_of(goal.target, found, facts)
        else:
            ok = any(choices.values()) and not (facts.ruined_outputs or facts.broken_rules)
            result = CompareResult(ok=ok, verdict=comparison.summary(facts, evaluation), comparison=facts)
        return replace(
            self._finish(choices, result), calibration_samples=sorted(selection), selection_samples=sorted(selection)
        )

    def _search(self, app: Application, numbers: Sequence[int], held_out_count: int, deadline: float) -> list[_Choices]:
        """Give more precision to the model that causes the most loss, until the verdict is likely to be "met".

        Return the versions to test on the held-out inputs, the safest first.
        """
        assert self.goal.target
        allowed = self.goal.target.allowed_loss
        while True:
            start, choices = time.monotonic(), self._choices()
            self._attempts.append(_Attempt(choices, found := self._evaluate(app, choices, numbers)))
            forecasts = ((each.forecast(held_out_count, allowed), each.drift(held_out_count)) for each in found.losses)
            forecast, drift = max(forecasts, default=(math.inf, 0))
            if found.loss <= allowed and (forecast <= allowed or found.loss == 0):
                return [choices]
            quantized, run_seconds = [name for name in choices if choices[name]], time.monotonic() - start
            if not quantized:
                break
            if time.monotonic() + (len(quantized) + 2) * run_seconds > deadline:
                self.notes.append("The time limit ended the search; raise --time-limit to try more.")
                break
            alone = {name: self._evaluate(app, {name: choices[name]}, numbers).loss for name in quantized}
            _, _, culprit = max((alone[name], self.models[name].damage, name) for name in quantized)
            if found.loss <= allowed and forecast - _RISK_TAKEN * drift <= allowed and len(quantized) > 1:
                safer = {**choices, culprit: None}
                self._attempts.append(_Attempt(safer, self._evaluate(app, safer, numbers)))
                return [safer, choices]
            self.models[culprit].improve((deadline - time.monotonic() - run_seconds) / 2)
            if not any(self._choices().values()):
                break
        # Of equally good attempts the later one has more precision, and so the better chance on other inputs.
        return [min(reversed(self._attempts), key=lambda each: each.evaluation.loss).choices]

    def _describe(self, choices: _Choices) -> Comparison:
        parts = {}
        for name, model in self.models.items():
            if choice := choices[name]:
                parts[name] = model.search.describe(choice)[1]
            else:
                original = model.search.original
                parts[name] = comparison.describe(original, original, self.goal.profile.hardware, self.weights)
        facts = comparison.joined(parts)
        facts.notes[:0] = self.notes
        for summary, choice in zip(facts.models, choices.values(), strict=True):
            summary.recipe = choice.recipe.title if choice else _UNCHANGED
        return facts

    def _finish(self, choices: _Choices, found: CompareResult) -> QuantizeResult:
        """Write the folder."""
        goal, rows, facts = self.goal, [], found.comparison
        with whole_folder(goal.destination, goal.source) as draft:
            self._write(choices, draft)
        for attempt in self._attempts if goal.target else ():
            assert goal.target
            titles = (
                f"{name.as_posix()}: {c.recipe.title if c else _UNCHANGED}" for name, c in attempt.choices.items()
            )
            size = sum(
                (Loaded.of(c.built.path, self.weights) if c else self.models[name].search.original).size
                for name, c in attempt.choices.items()
            )
            score, bound = goal.target.score(attempt.evaluation.loss), goal.target.score(attempt.evaluation.bound)
            rows.append(
                CandidateSummary(" | ".join(titles), score, None, attempt.choices is choices, bound, bytes=size)
            )
        return QuantizeResult(
            **vars(found),
            recipe=" | ".join(f"{each.path}: {each.recipe}" for each in facts.models),
            float_reasons={},
            script="",
            calibration_samples=[],
            candidates=rows,
            objective=goal.objective,
        )
