"""Running `moesaic convert`, which writes a copy of a checkpoint with its experts quantized."""

import json
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from moesaic.cluster.convert.atomic_folder import draft_of
from moesaic.cluster.convert.calibration_text import calibration_passages
from moesaic.cluster.download.model_folder import SMALL_FILES, fetch_model
from moesaic.cluster.machine.limits import usable_cores
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.cluster.user_io.text_files import typed_path
from moesaic.protos.contracts.checkpoint_files import read_json
from moesaic.protos.errors import CheckpointError, ConfigError
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.kernels.formats import GROUP_MULTIPLE, SILU, Quantization
from moesaic.workers.models.checkpoint.index import Checkpoint, Extent
from moesaic.workers.models.checkpoint.read_tensors import DTYPES, read_tensor
from moesaic.workers.models.layers.model_spec import ModelSpec, TensorNames
from moesaic.workers.models.model import Model
from moesaic.workers.quantization.quantize_experts import Job, quantize_calibrated, quantize_plainly
from moesaic.workers.quantization.rounding import Rounded
from moesaic.workers.quantization.writer import ShardWriter, packed_tensors, quantization_config

_DEFAULT_GROUP_SIZES = {4: 32, 8: 128}  # by the number of bits


@dataclass(frozen=True)
class Options:
    """The options of `moesaic convert`."""

    bits: int
    group_size: int | None = None
    skip_layers: str = ""
    calibration: Path | None = None
    calibration_tokens: int = 16_384
    revision: str | None = None


def convert(name: str, target: Path, options: Options) -> None:
    if options.calibration and options.bits != 4:
        raise ConfigError("--calibration is for int4; int8 needs none")
    with draft_of(typed_path(target).resolve()) as draft:
        model = fetch_model(name, options.revision)
        config = read_json(model.folder / "config.json")
        if config.get("quantization_config") or model.format_name:
            raise ConfigError(f"{name} is already quantized: convert the original")
        if not model.spec.routed_layers:
            raise ConfigError(f"{name} is a dense model, and convert quantizes only routed experts")
        if model.spec.moe.storage.has_biases:
            raise ConfigError(f"{name}'s experts have biases, which convert does not take: serve its MXFP4 checkpoint")
        if model.weights.names != TensorNames() or model.spec.moe.activation != SILU or model.spec.cache.has_states:
            family = config["model_type"]
            raise ConfigError(
                f"convert does not take the family {family}: serve a checkpoint that is already quantized"
            )
        quantization = _choose_quantization(options, model.spec)
        skipped = _parse_layers(options.skip_layers, model.spec.depth)
        layers = [index for index, layer in enumerate(model.spec.routed_layers) if layer not in skipped]
        if not layers:
            raise ConfigError("--skip-layers leaves no layer to quantize")
        experts = [expert for layer in layers for expert in model.weights.moe_layers[layer].experts]
        replaced = {extent.name for expert in experts for extent in expert.extents}
        checkpoint = Checkpoint(model.folder)
        if checkpoint.digests() != model.weight_digests:
            raise CheckpointError(f"the shards in {model.folder} were changed while in use")
        kept = [extent for extent in checkpoint if extent.name not in replaced]
        _check_disk_space(draft, kept, len(experts) * 3 * model.spec.width * model.spec.expert_width, quantization)

        copy_small_files(model.folder, draft)
        writer = ShardWriter(draft)
        _write_experts(model, quantization, layers, options, writer)
        modules = model.spec.moe.modules  # some families have two names for the MoE module; the copy uses the first
        for extent in kept:
            new_name = extent.name.replace(f".{modules[-1]}.", f".{modules[0]}.")
            writer.add({new_name: read_tensor(extent, DTYPES[extent.dtype])})
        writer.finish()
        config["quantization_config"] = quantization_config(model.spec, quantization, options.bits == 8, skipped)
        # The config comes last, so that an unfinished copy cannot be loaded.
        (draft / "config.json").write_text(json.dumps(config, indent=2))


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


def _write_experts(
    model: Model, quantization: Quantization, layers: list[int], options: Options, writer: ShardWriter
) -> None:
    spec = model.spec
    cores = usable_cores()
    texts = calibration_passages(model, options.calibration, options.calibration_tokens) if options.bits == 4 else None
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar, torch.inference_mode():
        task = bar.add_task("Quantizing experts", total=len(layers) * model.spec.experts)

        def emit(layer: int, expert: int, matrices: tuple[Rounded, ...]) -> None:
            tensors: dict[str, torch.Tensor] = {}
            for module, matrix in zip(spec.expert_modules(spec.routed_layers[layer], expert), matrices, strict=True):
                tensors |= packed_tensors(module, matrix, quantization.bits)
            writer.add(tensors)
            bar.advance(task)
            if not bar.console.is_terminal and expert == model.spec.experts - 1:
                bar.console.print(f"layer {layers.index(layer) + 1} of {len(layers)}", highlight=False)

        job = Job(model, quantization, layers, emit)
        if texts:
            kernels = load_kernels("auto", torch.float32, cores)
            torch.set_num_threads(cores)
            quantize_calibrated(job, kernels, texts)
        else:
            torch.set_num_threads(cores)
            quantize_plainly(job)


def _choose_quantization(options: Options, spec: ModelSpec) -> Quantization:
    common = math.gcd(spec.width, spec.expert_width)
    group = options.group_size or math.gcd(common, _DEFAULT_GROUP_SIZES[options.bits])
    if group % GROUP_MULTIPLE or common % group:
        raise ConfigError(
            f"the group size must be a multiple of {GROUP_MULTIPLE} that divides the experts' dimensions,"
            f" {spec.width} and {spec.expert_width}" + (f", and {group} is not" if options.group_size else "")
        )
    return Quantization(options.bits, group)


def _parse_layers(text: str, count: int) -> set[int]:
    layers: set[int] = set()
    for part in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        span = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise ConfigError(f"--skip-layers takes layers from 0 to {count - 1}, as in 0,2-3, and not '{part}'")
        layers.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return layers


def _check_disk_space(folder: Path, kept: list[Extent], weights: int, quantization: Quantization) -> None:
    """Check before the work begins, so that hours of it do not end on a full disk."""
    if unknown := [extent for extent in kept if extent.dtype not in DTYPES]:
        raise ConfigError(f"cannot copy {unknown[0].name}, which is {unknown[0].dtype}")
    bytes_per_weight = quantization.bits / 8 + 2.5 / quantization.group  # each group has a scale and a zero point
    size_bytes = sum(extent.nbytes for extent in kept) + weights * bytes_per_weight
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise ConfigError(
            f"not enough disk space: the output takes about {format_size(size_bytes)}, and {folder.parent} has"
            f" {format_size(free_bytes)} free"
        )
