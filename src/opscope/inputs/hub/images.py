"""Pictures as a model's pixel tensors."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from opscope.errors import InputError
from opscope.inputs.hub.failures import gist
from opscope.inputs.hub.loaded import Batch
from opscope.inputs.hub.needs import setting, tower
from opscope.inputs.hub.row import Row
from opscope.inputs.hub.samples import sample_picture

if TYPE_CHECKING:
    from PIL.Image import Image

_USUAL_SIZE = 224


def picture_of(row: Row) -> "Image":
    from PIL import Image, ImageOps

    if row.image is None:
        return Image.fromarray(sample_picture())
    try:
        with Image.open(row.image) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16"):
                # convert() would clip 16-bit grey to white instead of scaling it.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{row.place}: cannot read the image: {gist(error)}; give a PNG or JPEG file"
        ) from error


def encode_picture(picture: "Image", config: PreTrainedConfig, processor: Any) -> Batch:
    configs = tower(config, "vision_config", "encoder", "backbone_config")
    channels = setting(configs, "num_channels", "in_channels") or 3
    if channels == 1:
        picture = picture.convert("L")
    if processor is not None and channels in (1, 3):
        batch = dict(processor(images=picture, return_tensors="pt"))
    else:
        size = setting(configs, "image_size", "input_size") or _USUAL_SIZE
        batch = {"pixel_values": _plain_pixels(picture, channels, size)}
    frames = setting(configs, "num_frames")
    if frames and batch["pixel_values"].ndim == 4:
        batch["pixel_values"] = batch["pixel_values"][:, None].repeat(1, frames, 1, 1, 1)
    return batch


def _plain_pixels(picture: "Image", channels: int, size: Any) -> torch.Tensor:
    """Resize and scale to [-1, 1], repeating the colours for a model with more channels."""
    height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
    pixels = torch.tensor(np.atleast_3d(picture.resize((width, height)))).permute(2, 0, 1)
    return pixels[torch.arange(channels) % len(pixels)][None].contiguous() / 127.5 - 1
