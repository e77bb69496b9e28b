"""Running `moesaic convert`, which writes a quantized copy of a checkpoint."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from moesaic.cluster.convert.atomic_folder import draft_of
from moesaic.cluster.convert.calibration_text import calibration_passages
from moesaic.cluster.convert.mixed import MixedChoice
from moesaic.cluster.convert.options import Options
from moesaic.cluster.convert.progress import progress_bar
from moesaic.cluster.download.model_folder import SMALL_FILES, fetch_model
from moesaic.cluster.machine.limits import usable_cores
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.cluster.user_io.terminal import say
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.interface import Kernels
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.quantization.calibration import quantize_calibrated
from moesaic.workers.quantization.format_config import quantization_config
from moesaic.workers.quantization.parts import Forms, Module, Part, Source
from moesaic.workers.quantization.rounding import Rounded, round_to_nearest
from moesaic.workers.quantization.sensitivity import measure_losses
from moesaic.workers.quantization.writer import ShardWriter, copy_bytes, packed_tensors


def convert(name: str, target: Path, options: Options) -> None:
    options.check()
    with draft_of(typed_path(target).resolve()) as draft:
        source = open_source(name, options.revision)
        precisions = options.precisions(source)
        known = {part: bits for part, bits in precisions.items() if bits}
        mixed = MixedChoice(source, precisions, options) if options.bits is None else None
        _check_disk_space(draft, options.target_bytes or copy_bytes(source, options.all_forms(known)))
        if mixed:
            passages = calibration_passages(source.model, options.calibration, options.calibration_tokens)
            with progress_bar("Measuring", source.model.spec.depth) as advance, torch.inference_mode():
                losses = measure_losses(source, mixed.trials, _load_kernels(source), passages, lambda: advance(1))
            known |= mixed.choose(losses)
            say(mixed.report(losses, known))
        write_copy(source, known, options, draft)


def open_source(name: str, revision: str | None = None) -> Source:
    model = fetch_model(name, revision)
    if read_json(model.folder / "config.json").get("quantization_config") or model.format_name:
        raise ConfigError(f"{name} is already quantized: convert the original")
    source = Source(model)
    if unknown := [extent for extent in source.kept({}).values() if extent.dtype not in DTYPES]:
        raise ConfigError(f"cannot copy {unknown[0].name}, which is {unknown[0].dtype}")
    return source


def write_copy(source: Source, precisions: Mapping[Part, int], options: Options, folder: Path) -> None:
    """Fill an empty folder with a copy whose parts have these bits."""
    forms = options.all_forms(precisions)
    copy_small_files(source.model.folder, folder)
    writer = ShardWriter(folder)
    _write_quantized(source, forms, options, writer)
    for name, extent in source.kept(forms).items():
        writer.add({name: read_tensor(extent, DTYPES[extent.dtype])})
    writer.finish()
    config = read_json(source.model.folder / "config.json")
    config["quantization_config"] = quantization_config(source, forms)
    if source.head in forms and source.model.spec.tied_embeddings:
        for section in filter(None, (config, config.get("text_config"))):
            section["tie_word_embeddings"] = False
    # The config comes last, so that an unfinished copy cannot be loaded.
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def copy_small_files(source: Path, target: Path) -> None:
    patterns = (*SMALL_FILES, "additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*")
    for path in {path for pattern in patterns for path in source.glob(pattern)}:
        if path.is_file() and path.name != "config.json" and not path.name.endswith(".index.json"):
            try:
                content = path.read_bytes()
            except OSError as error:
                raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(content)


def _load_kernels(source: Source) -> Kernels:
    """Load the kernels that would serve the checkpoint by default, and give torch as many threads as they have."""
    cores = usable_cores()
    kernels = load_kernels("auto", torch.bfloat16 if source.scale_dtype is torch.bfloat16 else torch.float32, cores)
    torch.set_num_threads(cores)
    return kernels


def _write_quantized(source: Source, forms: Forms, options: Options, writer: ShardWriter) -> None:
    calibrated = {module: form for module, form in forms.items() if form.bits == 4}
    passages = calibration_passages(source.model, options.calibration, options.calibration_tokens) if calibrated else []
    kernels = _load_kernels(source)
    with progress_bar("Quantizing", sum(own.weight.elements for own in forms)) as advance, torch.inference_mode():

        def emit(matrices: Mapping[Module, Rounded]) -> None:
            tensors: dict[str, torch.Tensor] = {}
            for module, matrix in matrices.items():
                tensors |= packed_tensors(module, matrix, forms[module].bits)
            writer.add(tensors)
            advance(sum(module.weight.elements for module in matrices))

        def round_plainly(module: Module) -> Rounded:
            form = forms[module]
            return Rounded.join(
                [round_to_nearest(module.read(run), form, source.scale_dtype) for run in module.slices()]
            )

        for unit in (unit for part in source.parts for unit in part.units):
            if unit[0] in forms and unit[0] not in calibrated:
                emit({module: round_plainly(module) for module in unit})
        if calibrated:
            quantize_calibrated(source, calibrated, kernels, passages, emit)


def _check_disk_space(folder: Path, size_bytes: int) -> None:
    """Check before the work begins, so that hours of it do not end on a full disk."""
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise ConfigError(
            f"not enough disk space: the output takes about {format_size(size_bytes)}, and {folder.parent} has"
            f" {format_size(free_bytes)} free"
        )
