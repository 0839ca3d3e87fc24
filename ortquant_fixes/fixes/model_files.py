"""Fixes for how models are read and written: the caller's objects and files stay intact, and outputs are atomic."""

from __future__ import annotations

import copy
import functools
import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, listing, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import ON_LOAD, RUNNING_JOB
from ortquant_fixes.fixes.hosts.opening import annotated, is_path, reloaded
from ortquant_fixes.fixes.hosts.pipeline import AFTER, BEFORE, WRITE, Run
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.layers import file_size, stored_sizes
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch, Step
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime import release, server, sessions
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import read

# --- release-check ---
# A model whose IR version or opset is newer than the installed onnxruntime supports is reported at once. That is an
# error if the call needs a session, and otherwise a warning.


_OLD_IR_VERSION, _OLD_OPSET = 7, 13
_IDENTITY = "g (float[1] x) => (float[1] y) { y = Identity(x) }"


@functools.cache
def _is_supported(ir_version: int, domain: str, opset: int) -> bool:
    """Return whether onnxruntime loads a tiny model with these versions. It has no function that states its limits."""
    model = probing.model(_IDENTITY, _OLD_OPSET if domain else opset)
    model.ir_version = ir_version
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, opset))
    try:  # This model cannot crash a session, so there is no need to wait for the worker process.
        server.Sessions().open(0, model.SerializeToString(), sessions.for_loading(sessions.NONE))
    except Exception as error:  # onnxruntime's errors share no base class.
        return "NOT_IMPLEMENTED" in str(error)  # A missing kernel says nothing of the user's model.
    return True


def _check_versions(model: ModelProto, label: str, needs_session: bool) -> None:
    too_new = []
    if model.ir_version > _OLD_IR_VERSION and not _is_supported(model.ir_version, "", _OLD_OPSET):
        too_new.append(f"IR version {model.ir_version}")
    for entry in model.opset_import:
        domain = "" if entry.domain in walk.DEFAULT_DOMAINS else entry.domain
        is_recent = entry.version > _OLD_OPSET if not domain else domain == "ai.onnx.ml"
        if not is_recent or _is_supported(_OLD_IR_VERSION, domain, entry.version):
            continue
        if not domain or any(node.domain == domain for node in walk.nodes(model.graph)):
            too_new.append(f"opset {entry.version} {domain}".strip())
    if not too_new:
        return
    message = (
        f"{label} has {' and '.join(too_new)}, newer than onnxruntime {release.version()} supports. "
        "Upgrade onnxruntime, or export the model for an older version."
    )
    is_known_to_onnx = (
        model.ir_version <= onnx.IR_VERSION and (walk.default_opset(model) or 0) <= onnx.defs.onnx_opset_version()
    )
    if needs_session or not is_known_to_onnx:
        raise OrtQuantError(message)
    warn(message)  # The result may be meant for a later runtime.


def _check_before_preprocessing(model: ModelProto, run: Run) -> None:
    # Later releases go on without the optimizer.
    _check_versions(model, run.label, not run.options["skip_optimization"] and release_is("<1.31"))


def _probe_release_check() -> bool:
    source = probing.model(_IDENTITY, ir_version=99)
    return not probing.complains(lambda: probing.preprocessed(source, skip_optimization=True), "99")


RELEASE_CHECK = Fix(
    name="release-check",
    kind=Kind.DIAGNOSIS,
    fault="A model that is too new for the installed onnxruntime fails late and under a temporary name, or is not "
    "reported at all.",
    releases=">=1.16",
    probe=_probe_release_check,
    cure=(
        Step(ON_LOAD, _check_versions),
        Step(BEFORE, _check_before_preprocessing),
    ),
)


# --- input-folder ---
# Upstream's loader writes `<name>-inferred.onnx` beside the input, and then deletes it. This replacement only reads.


def _load(_proceed: Any, model_path: Path) -> ModelProto:
    with weights.scratch() as store:
        model = annotated(store.set_aside(read(Path(model_path), store)))
        store.bring_all_in(model)
    return model


def _load_a_copy(proceed: Any, model_path: Path, *args: Any, **kwargs: Any) -> Any:
    with weights.scratch() as store:
        return proceed(store.stage(read(Path(model_path), store)), *args, **kwargs)


def _probe_input_folder() -> bool:
    with probing.saved(probing.model("g (float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(4, 4))) as paths:
        neighbour = Path(paths[0]).with_name("in-inferred.onnx")
        neighbour.touch()
        seams.upstream().quantize_dynamic(*paths)
        return not neighbour.exists()


INPUT_FOLDER = Fix(
    name="input-folder",
    fault="Quantization writes and deletes a file beside its input.",
    probe=_probe_input_folder,
    cure=(Patch(seams.LOAD, _load, replaces=True),),
    relies_on=(seams.QUANTIZER.only("generate_identified_filename"),),
    fallback=(Patch(seams.LOAD, _load_a_copy),),
)


# --- callers-objects ---
# Upstream adds entries to `extra_options`, and strips the weights from a ModelProto when it saves it on the way. So it
# gets copies, and the caller's objects stay as they were.


def _pass_copies(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    # The copy is shallow, because an option may hold any object, which a custom operator class may share with the
    # caller.
    call.arguments["extra_options"] = copy.copy(call.arguments["extra_options"])
    if isinstance(call.arguments["model_input"], ModelProto):
        call.arguments["model_input"] = copy_of(call.arguments["model_input"])
    return proceed(*call.args, **call.kwargs)


def _reload(_proceed: Any, model: ModelProto) -> ModelProto:
    with weights.scratch() as store:
        result = reloaded(store.set_aside(model))
        store.bring_all_in(result)
    return result


def _reload_a_copy(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> Any:
    return proceed(copy_of(model), *args, **kwargs)


def _probe_callers_objects() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    given, options = copy_of(source), {"WeightSymmetric": True}
    with probing.saved(source) as (_, output):
        seams.upstream().quantize_dynamic(given, output, extra_options=options)
    return given != source or len(options) > 1


_COPIES = tuple(Patch(target, _pass_copies) for target in seams.ENTRY_POINTS)
CALLERS_OBJECTS = Fix(
    name="callers-objects",
    fault="Quantization edits the caller's ModelProto and `extra_options`.",
    probe=_probe_callers_objects,
    cure=(
        *_COPIES,
        Patch(seams.RELOAD, _reload, replaces=True),
    ),
    relies_on=(seams.QUANTIZER.only("load_model_with_shape_infer"),),
    fallback=(*_COPIES, Patch(seams.RELOAD, _reload_a_copy)),
    report="microsoft/onnxruntime#23268",
)


# --- whole-outputs ---
# A quantized model and its external data are written atomically: both appear complete, or neither changes.


def _is_left_to_upstream(wrapper: Any, output_path: Any) -> bool:
    """Return whether upstream should do the saving: into a stream, or of a model whose external data is not loaded.

    For a stream, this also reads the weights that are on disk back into the model.
    """
    if is_path(output_path):
        return not weights.current() and saving.has_unloaded_data(wrapper.model)
    if store := weights.current():
        store.bring_all_in(wrapper.model)
    return True


def _write_quantized(model: ModelProto, output_path: Any, store: Weights, is_external: bool) -> None:
    job = RUNNING_JOB.get()
    external = saving.External(attributes=True) if is_external else None
    saving.save(model, Path(os.fsdecode(output_path)), store, external, job.source if job else None)


def _weight_store() -> AbstractContextManager[Weights]:
    """Return the running call's weight store if there is one, as it knows which input files must not be replaced."""
    job = RUNNING_JOB.get()
    return nullcontext(job.weights) if job else weights.current_or_scratch()


def _save(proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False) -> Any:
    if _is_left_to_upstream(wrapper, output_path):
        return proceed(wrapper, output_path, use_external_data_format)
    wrapper.topological_sort()
    with _weight_store() as store:
        return _write_quantized(wrapper.model, output_path, store, use_external_data_format)


def _save_through_scratch_folder(
    proceed: Any, wrapper: Any, output_path: Any, use_external_data_format: bool = False
) -> Any:
    if _is_left_to_upstream(wrapper, output_path):
        return proceed(wrapper, output_path, use_external_data_format)
    with _weight_store() as store:
        draft = Path(tempfile.mkdtemp(dir=store.folder), Path(os.fsdecode(output_path)).name)
        proceed(wrapper, str(draft), use_external_data_format)
        return _write_quantized(read(draft, store), output_path, store, use_external_data_format)


def _probe_whole_outputs() -> bool:
    source = probing.model("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    with probing.saved(source) as paths:
        for _ in range(2):
            seams.upstream().quantize_dynamic(*paths, use_external_data_format=True)
        return os.path.getsize(f"{paths[1]}.data") > 64 * 64


WHOLE_OUTPUTS = Fix(
    name="whole-outputs",
    fault="Quantization writes straight into its output files, so a failure corrupts them and a rerun doubles the "
    "external data.",
    probe=_probe_whole_outputs,
    cure=(Patch(seams.SAVE, _save, replaces=True),),
    relies_on=(seams.QUANTIZER.only("_check_init"),),
    fallback=(Patch(seams.SAVE, _save_through_scratch_folder),),
    report="microsoft/winml-cli#185",
)


# --- preprocess-outputs ---
# A preprocessed model and its external data are written atomically too.


def _write_preprocessed(model: ModelProto, path: Path, external: saving.External | None, run: Run) -> None:
    saving.save(model, path, run.weights, external, run.path)


def _probe_preprocess_outputs() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=(32, 32))
    with probing.saved(source) as paths:
        for _ in range(2):
            seams.upstream("quantization.shape_inference").quant_pre_process(*paths, save_as_external_data=True)
        return Path(paths[1]).with_name("w").stat().st_size > 32 * 32 * 4


PREPROCESS_OUTPUTS = Fix(
    name="preprocess-outputs",
    fault="Preprocessing writes straight into its output files, so a failure corrupts them and a rerun doubles the "
    "external data.",
    releases=">=1.16",
    probe=_probe_preprocess_outputs,
    cure=(Step(WRITE, _write_preprocessed),),
)


# --- grown-files ---
# If constant folding makes a model much larger, a warning names the tensors that it has added.


_MOST_GROWTH = 0.5
_LEAST_BYTES = 2**16  # A smaller gain matters to no one.


def _report_growth(model: ModelProto, run: Run) -> ModelProto:
    before, after = stored_sizes(run.source.graph), stored_sizes(model.graph)
    gain = after.total() - before.total()
    if gain > _LEAST_BYTES and gain > _MOST_GROWTH * (size := file_size(run.source)):
        added = listing([repr(name) for name, _ in (after - before).most_common()], 3)
        run.notes.append(
            f"The result is larger, at {file_size(model) / size:.1f} times the size, as it stores tensors that the "
            f"model used to compute: {added}. With skip_optimization=True they stay computed."
        )
    return model


def _probe_grown_files() -> bool:
    text = "g (float[1, 256] x) => (float[1, 256] y) { table = Mul(rows, columns)  y = MatMul(x, table) }"
    steps = np.arange(256, dtype=np.float32)
    source = probing.model(text, rows=steps[:, None], columns=steps[None])
    return not probing.complains(lambda: probing.preprocessed(source), "larger")


GROWN_FILES = Fix(
    name="grown-files",
    kind=Kind.DIAGNOSIS,
    fault="Preprocessing folds a computed table into the file, which can grow severalfold without a warning.",
    releases=">=1.16",
    probe=_probe_grown_files,
    cure=(Step(AFTER, _report_growth),),
)
