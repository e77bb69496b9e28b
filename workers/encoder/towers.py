"""transformers' own image processors and vision towers, loaded without the language model around them."""

from collections.abc import Callable
from typing import Any

import PIL
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from moesaic.protos.contracts.images import ImageSettings
from moesaic.protos.errors import CheckpointError
from moesaic.workers.models.checkpoint.read_tensors import read_tensor
from moesaic.workers.models.model import Model
from moesaic.workers.models.vision import tower_tensors


class Tower:
    """A loaded vision tower. Only one thread may call it."""

    def __init__(
        self, model: Model, settings: ImageSettings, dtype: torch.dtype, threads: int, on_layer: Callable[[], None]
    ) -> None:
        """`on_layer` is called before each of its layers, and can end the work by raising."""
        self._threads = threads
        self._dtype = dtype
        # Without instructions for a 16-bit format, torch is several times slower in it than in float32.
        is_fast = dtype is torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        computing_dtype = dtype if is_fast else torch.float32
        config = transformers.AutoConfig.from_pretrained(model.folder)
        with no_init_weights():
            self._module = (_Grid if settings.scheme == "grid" else _Tiles)(config, settings, computing_dtype)
        _fill(self._module, model)
        for layers in self._module.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else ():
                layer.register_forward_pre_hook(lambda *_: on_layer())

    @property
    def kernels(self) -> str:
        """The instruction sets and library versions that decide its bits."""
        libraries = f"torch {torch.__version__}, transformers {transformers.__version__}, Pillow {PIL.__version__}"
        extensions = {"bf16": torch.cpu._is_avx512_bf16_supported(), "amx": torch.cpu._is_amx_tile_supported()}
        instructions = torch.backends.cpu.get_cpu_capability().lower(), *filter(extensions.get, extensions)
        return f"{'+'.join(instructions)} ({libraries})"

    @torch.inference_mode()
    def encode(self, picture: Image) -> Tensor:
        """[tokens, layers, width]: each token's embedding, and then what is added to it after the first layers."""
        torch.set_num_threads(self._threads)  # torch divides some sums among its threads
        rows: Tensor = self._module(picture)
        return rows.to(self._dtype).contiguous()


class _Grid(nn.Module):
    """Qwen's tower, which sees the whole image at once."""

    def __init__(self, config: Any, settings: ImageSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self._processor = Qwen2VLImageProcessorPil(**settings.processor)
        is_hybrid = config.model_type == "qwen3_5_moe"
        kind: Any = transformers.Qwen3_5MoeVisionModel if is_hybrid else transformers.Qwen3VLMoeVisionModel
        self.visual = kind._from_config(config.vision_config, dtype=dtype)

    def forward(self, picture: Image) -> Tensor:
        inputs = self._processor(images=[picture], return_tensors="pt")
        pixels = inputs["pixel_values"].to(self.visual.dtype, copy=True)  # numpy's alignment varies, and torch's not
        output = self.visual(pixels, grid_thw=inputs["image_grid_thw"], return_dict=True)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class _Tiles(nn.Module):
    """Idefics3's tower, which sees one tile at a time."""

    def __init__(self, config: Any, settings: ImageSettings, dtype: torch.dtype) -> None:
        from transformers.models.idefics3 import modeling_idefics3

        super().__init__()
        self._processor = Idefics3ImageProcessorPil(**settings.processor)
        parts: Any = modeling_idefics3
        self.vision_model = parts.Idefics3VisionTransformer._from_config(config.vision_config, dtype=dtype)
        self.connector = parts.Idefics3Connector(config).to(dtype)

    def forward(self, picture: Image) -> Tensor:
        [tiles] = self._processor(images=[picture], return_tensors="pt")["pixel_values"]
        seen = (self.vision_model(tile[None].to(self.vision_model.dtype, copy=True)) for tile in tiles)
        return torch.cat([self.connector(own.last_hidden_state)[0] for own in seen])[:, None]


@torch.no_grad()
def _fill(module: nn.Module, model: Model) -> None:
    stored = tower_tensors(model)
    wanted = module.state_dict()
    for name in sorted({*stored, *wanted}):
        if name not in stored or name not in wanted or stored[name].shape != wanted[name].shape:
            raise CheckpointError(
                f"the vision tower's tensor {name} is missing, or is not as config.json describes it:"
                " set encoder.workers to 0 to serve only text"
            )
        wanted[name].copy_(read_tensor(stored[name], wanted[name].dtype))
    module.eval()
