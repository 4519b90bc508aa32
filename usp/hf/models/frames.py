"""Cuts the arguments of a model's `get_image_features` or `get_video_features` into frames that it encodes apart.

A frame is the least that a vision tower can encode alone: an image, a tile of one, or one step of a video.
"""

import math
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch

Encoder = Callable[..., Any]


class Frames(NamedTuple):
    costs: list[int]  # of each frame, in any unit
    encode: Callable[[int, int], Any]  # the encoder's output for the frames from `start` to `stop`


def along_first_axis(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """For `pixel_values` of `[frames, ...]`, beside sizes or positions with an entry for each frame."""
    names = [name for name in ("pixel_values", "image_sizes", "image_position_ids") if arguments.get(name) is not None]
    costs = [1] * len(arguments["pixel_values"])
    if "image_sizes" in names:
        costs = torch.as_tensor(arguments["image_sizes"]).prod(-1).tolist()
    return Frames(costs, lambda start, stop: encoder(**arguments | {key: arguments[key][start:stop] for key in names}))


def mistral3_images(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """Mistral 3 squeezes the first axis of its projector's `[tokens, features]`, and a rank may have just one token."""

    def encode(**cut: Any) -> Any:
        with backbone.multi_modal_projector.register_forward_hook(lambda module, args, features: features[None]):
            return encoder(**cut)

    return along_first_axis(backbone, encode, arguments)


def on_grids(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """For Qwen's `[patches, features]`, beside a grid of (time, height, width) for each image or video."""
    pixels, grid = ("pixel_values", "image_grid_thw")
    if pixels not in arguments:
        pixels, grid = "pixel_values_videos", "video_grid_thw"
    grids = arguments[grid].tolist()
    sources = [number for number, (steps, *_) in enumerate(grids) for _ in range(steps)]
    costs = [math.prod(grids[number][1:]) for number in sources]
    ends = [0, *accumulate(costs)]
    # A processor may have added tables for all the frames, which the tower otherwise derives from the grids.
    others = {key: x for key, x in arguments.items() if not key.startswith(("image_", "video_"))}

    def encode(start: int, stop: int) -> Any:
        # A video's steps stay in one grid, since the tower works out positions for each grid in Python.
        own = [[steps, *grids[number][1:]] for number, steps in Counter(sources[start:stop]).items()]
        cut = {pixels: arguments[pixels][ends[start] : ends[stop]], grid: arguments[grid].new_tensor(own)}
        return encoder(**others | cut)

    return Frames(costs, encode)


def video_as_images(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """For Gemma 4's `[..., patches, features]`, whose frames are encoded as images are."""
    pixels, positions = (arguments[name].flatten(0, -3) for name in ("pixel_values_videos", "video_position_ids"))
    images = {"pixel_values": pixels, "image_position_ids": positions, "return_dict": True}
    return along_first_axis(backbone, backbone.get_image_features, images)


def tiles_of_rows(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """For Idefics' `[rows, tiles, channels, height, width]`, in which tiles of zeros are padding."""
    names = [name for name in ("pixel_values", "pixel_attention_mask") if arguments.get(name) is not None]
    real = arguments["pixel_values"].flatten(0, 1).flatten(1).any(1).nonzero().flatten().tolist() or [0]

    def encode(start: int, stop: int) -> Any:
        return encoder(**arguments | {name: arguments[name].flatten(0, 1)[real[start:stop]][None] for name in names})

    return Frames([1] * len(real), encode)


def onevision_images(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """LLaVA-OneVision tiles an image only if it is alone in its sample. So several are dealt out in twos and threes."""
    pixels, sizes, counts = arguments["pixel_values"], arguments["image_sizes"], arguments.get("batch_num_images")
    if pixels.ndim != 5:  # the tiles of all images are joined already
        return Frames([1], lambda start, stop: encoder(**arguments))
    counts = [1] * len(pixels) if counts is None else [int(count) for count in counts if count]
    groups = [size for n in counts for size in ([1] if n == 1 else [2] * (n // 2 - 1) + [2 + n % 2])]
    ends = [0, *accumulate(groups)]

    def encode(start: int, stop: int) -> Any:
        own = slice(ends[start], ends[stop])
        cut = {"pixel_values": pixels[own], "image_sizes": sizes[own], "batch_num_images": groups[start:stop]}
        return encoder(**arguments | cut)

    return Frames([pixels.shape[1] if size == 1 else size for size in groups], encode)


def onevision_video(backbone: Any, encoder: Encoder, arguments: dict[str, Any]) -> Frames:
    """Each frame is encoded as a video, which ends in a newline token. Only a real video's last frame keeps it."""
    name = next(name for name in ("pixel_values_videos", "pixel_values") if name in arguments)
    config = backbone.config.vision_config
    pooled = math.ceil(config.image_size // config.patch_size / 2) ** 2
    length, frames = arguments[name].shape[1], arguments[name].flatten(0, 1)[:, None]

    def encode(start: int, stop: int) -> Any:
        output = encoder(**arguments | {name: frames[start:stop]})
        if output.pooler_output.shape[1] == pooled:
            raise ValueError(
                "this version of Transformers adds LLaVA-OneVision's newline token after a video's features, where usp "
                "cannot shard it: upgrade Transformers, or pass the frames as images"
            )
        kept = [x if (start + i + 1) % length == 0 else x[:-1] for i, x in enumerate(output.pooler_output)]
        output.pooler_output = torch.cat(kept)[None]
        return output

    return Frames([1] * len(frames), encode)
