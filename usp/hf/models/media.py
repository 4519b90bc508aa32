"""Images and video. The model embeds one rank's tokens, and is handed the features of just those.

Where the family says how, a group's ranks each encode some of the frames, and send each feature to the rank that has
its token. Otherwise every rank encodes all, and keeps its own.
"""

import inspect
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from usp.distributed.groups import agreement_of
from usp.hf.models import tested
from usp.hf.models.batch import PIXELS, Shard, tokens_of
from usp.hf.models.frames import Frames
from usp.hf.models.routing import replace_forward
from usp.hf.models.script_code import has_script_forward, has_script_hook
from usp.hf.outputs.collectives import move
from usp.hf.outputs.token_map import TokenMap, to_device
from usp.hf.randomness import seed_from_generators, seeded

_NAME_OF_MEDIA = re.compile("pixel_values|image|video|audio|patches|input_features|input_values|mm_encoder_outputs")
TOWER_OUTPUTS = ("image_outputs", "video_outputs", "image_hidden_states", "video_hidden_states")


class TowerOutput(tuple[()]):
    """Stands where the model would return its tower's output. To code that walks through outputs, it is empty."""

    def __getattr__(self, name: Any) -> Any:
        raise AttributeError(
            f"{name}: a sequence-parallel call does not return the vision tower's output, of which a rank has only a "
            "part. Call model.get_image_features for it"
        )

    __getitem__ = __getattr__

    def to_tuple(self) -> "TowerOutput":
        return self


def media_in(batch: Mapping[str, Any]) -> list[str]:
    return [medium for medium, key in PIXELS.items() if batch.get(key) is not None]


def check_media(backbone: Any, model_type: str, batch: Mapping[str, Any]) -> None:
    """Pixels or features that usp does not hand out would be matched with the wrong tokens."""
    known = [medium for medium in media_in(batch) if model_type in tested.MEDIA[medium]]
    read = {key for medium in known for key in backbone.usp_sharding.encoder_arguments[medium]}
    keys = [key for key, x in batch.items() if key not in read and _NAME_OF_MEDIA.search(key) and _has_values(x)]
    if keys:
        raise ValueError(
            f"usp has not been compared with one process on {keys[0]} for a {model_type} model: pass text alone, "
            "choose a model that docs/models.md lists with such input, or train at sp_size=1"
        )


def _has_values(x: Any) -> bool:
    """As opposed to sizes, grids and masks. Pixels may be bytes."""
    tensors = (leaf for leaf in tree_leaves(x) if isinstance(leaf, Tensor))
    return any(tensor.ndim > 1 and (tensor.is_floating_point() or tensor.dtype == torch.uint8) for tensor in tensors)


def route_encoders(backbone: Any) -> None:
    for medium in PIXELS:
        if hasattr(backbone, name := f"get_{medium}_features"):
            parameters = tuple(inspect.signature(getattr(backbone, name)).parameters)
            replace_forward(backbone, partial(_encode, medium, parameters), f"usp_stock_{name}", name)


def encoder_arguments(backbone: Any, medium: str) -> list[str]:
    """The keys of a batch that the encoder reads. They have no entry for each token, whatever their shape."""
    encoder = getattr(type(backbone), f"get_{medium}_features", None)
    names = [*inspect.signature(encoder).parameters][1:] if encoder else []
    return [PIXELS[medium], *(name for name in names if name not in (*PIXELS.values(), "input_ids", "kwargs"))]


def stand_ins_for_absent_media(backbone: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Blank images or video, where another group has real ones and FSDP2 or ZeRO-3 needs all ranks in the tower."""
    group, by_rank = _media_of_all_ranks(backbone, batch)
    found: dict[str, Any] = {}
    for medium in PIXELS:
        holders = [rank for rank, media in enumerate(by_rank) if medium in media]
        if 0 < len(holders) < len(by_rank):
            keys = backbone.usp_sharding.encoder_arguments[medium]
            own = {key: batch[key] for key in keys if batch.get(key) is not None}
            sample = [{key: _without_values(x) for key, x in own.items()}]
            dist.broadcast_object_list(sample, group=group, group_src=holders[0])
            if medium not in media_in(batch):
                found |= {key: _blank(x, tokens_of(batch).device) for key, x in sample[0].items()}
    return found


def require_the_same_media(model: Any, batch: Mapping[str, Any]) -> None:
    """For a model whose tower runs before its backbone, where usp cannot put blank images in."""
    if len({tuple(media) for media in _media_of_all_ranks(model, batch)[1]}) > 1:
        raise ValueError(
            f"only some groups have images or video in this step, and under FSDP2 or ZeRO-3 they would wait in "
            f"{type(model).__name__}'s tower for the others: give every batch the same kinds of input, or use ZeRO-2"
        )


def _media_of_all_ranks(model: Any, batch: Mapping[str, Any]) -> tuple[Any, list[list[str]]]:
    """The ranks that have to enter a tower together, and what each has for it. Collective among those."""
    if not hasattr(model, "get_image_features") or (group := _ranks_sharing_weights(model)) is None:
        return None, []
    return group, agreement_of(group).agree({"the place": "before the vision tower"}, media_in(batch))


def _without_values(x: Any) -> Any:
    """Pixels travel as a shape, and the sizes and grids that describe them whole."""
    return x.to("meta" if x.is_floating_point() else "cpu") if isinstance(x, Tensor) else x


def _blank(x: Any, device: torch.device) -> Any:
    if not isinstance(x, Tensor):
        return x
    return torch.ones_like(x, device=device) if x.is_meta else x.to(device)  # some models skip an image of zeros


def _ranks_sharing_weights(backbone: Any) -> Any:
    if hasattr(next(backbone.parameters()), "ds_id"):
        return dist.group.WORLD
    wrapped = (module for module in backbone.modules() if isinstance(module, FSDPModule) and module is not backbone)
    groups = (module._get_fsdp_state()._fsdp_param_group for module in wrapped)
    mesh = next((group.mesh_info.mesh for group in groups if group), None)
    mesh = mesh or next((w.device_mesh for w in backbone.parameters() if isinstance(w, DTensor)), None)
    if mesh is None:
        return None
    # Replicas meet only to average gradients.
    spans_job = torch.is_grad_enabled() and mesh.size() == dist.get_world_size()
    return dist.group.WORLD if spans_job else mesh.get_group(mesh.ndim - 1)


class MediaPass:
    """The images and video of one forward pass."""

    def __init__(self, shard: Shard, token_map: TokenMap) -> None:
        self.shard, self.token_map = shard, token_map
        self.device = tokens_of(shard.whole).device
        self.groups_seed = seed_from_generators(self.device) if media_in(shard.whole) else 0
        if media_in(shard.whole) and shard.whole.get("input_ids") is None:
            raise ValueError("usp finds an image's tokens by their ids: pass input_ids, and not inputs_embeds")

    def features(self, backbone: Any, medium: str, encoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """The encoder's output, with the features of this rank's tokens in their order."""
        split, is_blank = (
            backbone.usp_sharding.family.split_frames.get(medium),
            medium not in media_in(self.shard.whole),
        )
        if split and self.token_map.group and not is_blank and _may_look_across_frames(backbone, self.token_map.group):
            split = None
        frames = split(backbone, encoder, arguments) if split else Frames([1], lambda *_: encoder(**arguments))
        is_shared = bool(split and self.token_map.group and not is_blank)
        start, stop = _share(frames.costs, self.token_map) if is_shared else (0, 0 if is_blank else len(frames.costs))
        # A rank with no frame encodes one all the same, so that it takes part in gathering and averaging weights.
        with nullcontext() if is_shared or not self.token_map.group else self._groups_random_numbers():
            output = frames.encode(start, stop) if start < stop else frames.encode(0, 1)
        deeper = getattr(output, "deepstack_features", None) or []
        parts = [_as_rows(part) for part in (output.pooler_output, *deeper)]
        rows = (torch.cat(parts, dim=1) if deeper else parts[0])[: None if start < stop else 0]
        if not is_blank:
            rows = self._own_rows(rows, getattr(backbone.config, f"{medium}_token_id"), is_shared)
        first, *others = rows.split([part.shape[1] for part in parts], dim=1)
        output.pooler_output = _shaped_like(medium, output.pooler_output, first)
        if deeper:
            output.deepstack_features = list(map(partial(_shaped_like, medium), deeper, others))
        return output

    @contextmanager
    def _groups_random_numbers(self) -> Iterator[None]:
        """Where every rank encodes all frames, an image whose tokens span ranks still has one draw of dropout."""
        self.groups_seed += 1
        with seeded(self.groups_seed, self.device) as drew:
            yield
        if any(drew):
            torch.rand((), device=self.device)  # so that the next pass has another seed

    def _own_rows(self, rows: Tensor, token_id: int, is_shared: bool) -> Tensor:
        shard, token_map = self.shard, self.token_map
        is_placeholder = shard.whole["input_ids"].cpu().flatten() == token_id
        counts = [len(rows)]
        if is_shared and token_map.group:
            counts = agreement_of(token_map.group).agree({"the place": "after the vision tower"}, len(rows))
        if sum(counts) != is_placeholder.sum():
            raise ValueError(
                f"the batch has {is_placeholder.sum()} tokens of id {token_id}, and the vision tower made "
                f"{sum(counts)} features for them: do not truncate rows inside an image or video"
            )
        wanted = (is_placeholder.cumsum(0) - 1)[shard.indices[is_placeholder[shard.indices]]]
        if is_shared:
            encoded_on = TokenMap(torch.repeat_interleave(torch.tensor(counts)), token_map.sharing)
            target = TokenMap(shard.owners[is_placeholder], token_map.sharing)
            rows, wanted = move(rows, encoded_on, target, "the vision tower's features"), target.row_numbers[wanted]
        return rows.index_select(0, to_device(wanted, rows.device))


@torch.compiler.disable
def _encode(
    medium: str, parameters: tuple[str, ...], backbone: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    sharding = backbone.usp_sharding
    if (media := sharding.media_pass) is None:
        return stock(*args, **kwargs)
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    sharding.media_pass = None  # one encoder may call the other
    try:
        return media.features(backbone, medium, stock, {k: x for k, x in arguments.items() if not k.startswith("usp_")})
    finally:
        sharding.media_pass = media


def tower_modules(backbone: Any) -> list[nn.Module]:
    """Those of the towers and their projectors."""
    if not hasattr(backbone, "get_image_features"):
        return []
    others = {backbone, *backbone.get_decoder().modules()}
    return [module for module in backbone.modules() if module not in others]


def _may_look_across_frames(backbone: Any, group: dist.ProcessGroup) -> bool:
    """A script's own module or hook may, on any rank, as temporal attention does. Collective."""
    may = any(
        has_script_forward(module) or has_script_hook(module) or (isinstance(module, _BatchNorm) and module.training)
        for module in tower_modules(backbone)
    )
    return agreement_of(group).agree({"the place": "in the vision tower"}, may, combine=any)


def _share(costs: list[int], token_map: TokenMap) -> tuple[int, int]:
    """This rank's run of frames. A frame goes to the rank in whose share of the cost its middle lies."""
    middles = [(end - cost / 2) * token_map.size for end, cost in zip(accumulate(costs), costs, strict=True)]
    start, stop = (bisect_left(middles, sum(costs) * rank) for rank in (token_map.rank, token_map.rank + 1))
    return start, stop


def _as_rows(features: Any) -> Tensor:
    """`[tokens, width]`, from a tensor or from one for each image."""
    return features.flatten(0, -2) if isinstance(features, Tensor) else torch.cat([*map(_as_rows, features)])


def _shaped_like(medium: str, features: Any, rows: Tensor) -> Any:
    """A rank may have no rows. Models divide by an image's tokens but loop over videos, so each token stands for an
    image, and all of them for one video."""
    if not isinstance(features, Tensor):
        return type(features)([_shaped_like(medium, features[0], rows)])
    new_axes = (None,) * (features.ndim - 2)
    return rows[(slice(None), *new_axes)] if medium == "image" else rows[new_axes]
