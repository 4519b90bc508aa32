"""What one `Accelerator` does under `sp_backend="usp"`."""

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig, DummyScheduler, recursively_apply
from torch import Tensor, nn

import usp.hf
from usp.attention import USPAttention
from usp.hf.batch import fingerprint
from usp.hf.config import USPConfig
from usp.hf.model import parallelize
from usp.hf.patch import Hook, View
from usp.hf.support import find_model
from usp.mesh import channel


def check_config(config: Any, handler: Any) -> USPConfig:
    """Returns the settings of a `ParallelismConfig` whose back end is usp."""
    if config.sp_enabled and (config.cp_enabled or config.tp_enabled):
        raise ValueError('sp_backend="usp" does not combine with cp_size or tp_size: set them to 1, and raise sp_size')
    if handler is None or isinstance(handler, DeepSpeedSequenceParallelConfig):
        handler = USPConfig(seq_length=getattr(handler, "sp_seq_length", None))
    if not isinstance(handler, USPConfig):
        raise ValueError(f'sp_backend="usp" takes a usp.USPConfig as its sp_handler, not a {type(handler).__name__}')
    handler.check_degrees(config.sp_size)
    return handler


def check_sizes(config: Any) -> None:
    processes = PartialState().num_processes
    if config.total_size in (1, processes):
        return
    fix = f"start {config.total_size} processes (on CPU: `usp launch --cpu`, or torchrun with Accelerator(cpu=True))"
    if processes % config.sp_size == 0:
        fix += f", or make dp_replicate_size × dp_shard_size equal {processes // config.sp_size}"
    raise ValueError(
        f"dp_replicate_size × dp_shard_size × sp_size is {config.dp_replicate_size} × {config.dp_shard_size} × "
        f"{config.sp_size} = {config.total_size}, but there are {processes} processes: {fix}"
    )


def check_running(config: Any, running: Any) -> None:
    """`running` is the config that took effect in this process, and `config` the one that was asked for."""
    asked, actual = (c.sp_size if c is not None and c.sp_backend == "usp" else 1 for c in (config, running))
    if asked != actual:
        raise ValueError(
            "Accelerate keeps the parallelism_config of the first Accelerator in a process, and this is not the "
            "first: give the same parallelism_config to both"
        )


class Backend:
    def __init__(self, accelerator: Any, config: Any) -> None:
        self.accelerator, self.settings, self.size = accelerator, config.sp_handler, config.sp_size
        self.attentions: WeakKeyDictionary[nn.Module, USPAttention | None] = WeakKeyDictionary()
        self.latest: USPAttention | None = None  # of the model that was prepared last
        self.beside: USPAttention | None = None  # of the model in the `prepare` call that is under way
        self.whole_batches = False  # a Trainer keeps batches whole, and leaves sharding to the model
        if self.size == 1:
            return
        running, kind = accelerator.parallelism_config, accelerator.distributed_type
        if (kind == DistributedType.FSDP and not accelerator.is_fsdp2) or kind in ("MEGATRON_LM", "XLA"):
            raise ValueError('sp_backend="usp" runs under DDP, FSDP2 and DeepSpeed: for FSDP, set fsdp_version to 2')
        if accelerator.device.type == "cpu":
            # gloo's threads need the GIL to free a collective's tensors, and abort a Python that has begun to exit.
            atexit.register(time.sleep, 0.1)
        mesh = accelerator.torch_device_mesh
        self.mesh, self.dp_size = mesh["sp"], accelerator.num_processes // self.size
        self.dp_rank = accelerator.process_index // self.size
        self.dp_group = mesh[tuple(running.dp_dim_names)]._flatten("dp").get_group() if self.dp_size > 1 else None

    @contextmanager
    def preparing(self, objects: tuple[Any, ...]) -> Iterator[None]:
        """Prepares the models before anything wraps them, and ties the loaders beside them to the first."""
        attentions = [self.prepare_model(model) for model in objects if isinstance(model, nn.Module)]
        self.beside = attentions[0] if attentions else None
        try:
            yield
        finally:
            self.beside = None

    def prepare_model(self, model: nn.Module) -> USPAttention | None:
        """Runs once for a model, however often it is prepared and whatever wraps it by then."""
        settings = self.settings
        reduce = settings.reduce_memory or settings.offload
        if self.size == 1 and not reduce:
            return None
        entry = find_model(model)[0]
        if entry not in self.attentions:
            if reduce:
                usp.hf.reduce_memory(entry, offload=bool(settings.offload), kernel=settings.kernel)
            if self.size > 1:
                self.latest = parallelize(entry, settings.ulysses_degree, settings.ring_degree, **self._options())
            self.attentions[entry] = self.latest
        return self.attentions[entry]

    def current_attention(self) -> USPAttention:
        """With no model yet there are no heads to plan for, and a ring suits any."""
        if self.latest is None:
            self.latest = USPAttention(1, mesh=self.mesh, kernel=self.settings.kernel or "auto")
        return self.latest

    def _options(self) -> dict[str, Any]:
        settings = self.settings
        options = {name: getattr(settings, name) for name in ("ring_inner", "cluster", "kernel")}
        return {"mesh": self.mesh, "seq_len": settings.seq_length} | {k: v for k, v in options.items() if v}

    @contextmanager
    def hidden_from_deepspeed(self, objects: tuple[Any, ...]) -> Iterator[None]:
        """DeepSpeed is set up for plain data parallelism over all ranks."""
        state = self.accelerator.state
        if state.deepspeed_plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0) > 1:
            raise ValueError('sp_backend="usp" does not combine with DeepSpeed\'s autotp_size: leave it out')
        # Accelerate divides the length of DeepSpeed's own schedule by all the processes.
        schedules = {x: x.total_num_steps for x in objects if isinstance(x, DummyScheduler) and x.total_num_steps}
        config, state.parallelism_config = state.parallelism_config, None
        for schedule in schedules:
            schedule.total_num_steps *= 1 if self.accelerator.split_batches else self.size
        try:
            yield
        finally:
            state.parallelism_config = config
            for schedule, steps in schedules.items():
                schedule.total_num_steps = steps

    def data_parallel_view(self, **replaced: Any) -> Any:
        """The accelerator as it would be at `sp_size=1`, with one process for each group."""
        return View(
            self.accelerator,
            num_processes=self.dp_size,
            parallelism_config=None,
            **{"gather": lambda data: recursively_apply(self._gather_groups, data, error_on_other_type=True)}
            | replaced,
        )

    def check_streams(self, *, ended: bool) -> None:
        """Raises unless the data has ended for all groups or for none. Only a stream split by its files ends apart."""
        if self.dp_group is None or self.accelerator.dispatch_batches is not False:
            return
        try:
            channel(self.dp_group).agree({"the end of the data": ended})
        except ValueError:
            raise ValueError(
                "one group's part of the stream ran out before another's, which would wait for it forever. With "
                "dispatch_batches=False, as SFTTrainer sets it, Accelerate splits a stream by its files: make it one "
                "file or equally long ones, or load the dataset without streaming"
            ) from None

    def gather_for_metrics(self, stock: Hook, input_data: Any, use_gather_object: bool = False) -> Any:
        """Counts each sample once, though every rank of its group holds it. Outside a Trainer a scalar is taken to
        describe one shard, such as a count of its tokens, so every rank's is returned."""
        if not self.whole_batches and isinstance(input_data, Tensor) and input_data.ndim == 0:
            by_group = self.accelerator.gather(input_data).view(self.dp_size, self.size)
            return stock(self.data_parallel_view(gather=lambda data: data), by_group).flatten()
        leaves: list[Any] = []
        try:
            recursively_apply(leaves.append, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:
            return stock(self.accelerator, input_data if self.mesh.get_local_rank() == 0 else [], True)
        if not self.whole_batches:
            self._check_per_sample(leaves)
        return stock(self.data_parallel_view(), input_data)

    def _check_per_sample(self, tensors: list[Tensor]) -> None:
        try:
            self.current_attention().agree(metrics=fingerprint(*tensors))
            if all(tensor.ndim for tensor in tensors):
                return
        except ValueError:
            pass
        raise ValueError(
            "gather_for_metrics takes one scalar for each rank, or tensors that describe whole samples and so are "
            "equal across a sequence-parallel group: gather scalars one by one, and pass per-token tensors through "
            'batch["usp_shard"].unshard first'
        )

    def _gather_groups(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor).contiguous()
        if self.dp_group is None:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.dp_size)]
        dist.all_gather(parts, tensor, group=self.dp_group)
        return torch.cat(parts)
