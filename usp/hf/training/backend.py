"""What one `Accelerator` does under `sp_backend="usp"`."""

import atexit
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from accelerate import DistributedType, PartialState
from accelerate.utils import DeepSpeedSequenceParallelConfig
from accelerate.utils.deepspeed import DummyScheduler
from torch import nn

from usp.distributed.groups import ALONE, agreement_of
from usp.distributed.lone_failure import end_job_unless_all_failed
from usp.hf.config import USPConfig
from usp.hf.diffusion.support import find_transformers, holds_a_plan
from usp.hf.entry import is_diffusion, log_text_encoders, parallelize
from usp.hf.log import log
from usp.hf.memory.model import reduce_memory
from usp.hf.models.ahead import has_requests, work_ahead
from usp.hf.models.first_batch import leave_open
from usp.hf.models.support import backbone_of, find_models
from usp.hf.randomness import share_generators
from usp.hf.training.processes import Processes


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
    fix = f"start {config.total_size} processes"
    if processes == 1:  # which may be how Accelerate counts several CPU processes
        fix += " (on CPU: `usp launch --cpu`, or torchrun with Accelerator(cpu=True))"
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
        self.prepared: WeakSet[nn.Module] = WeakSet()  # the Transformers and diffusers models in what has been prepared
        self.has_diffusion_model = False
        self.for_evaluation: WeakSet[nn.Module] = WeakSet()
        self.in_trainer = False
        self.streams_may_end_apart = accelerator.dispatch_batches is False
        self.coming: deque[dict[str, Any]] = deque(maxlen=1)  # batches, as many as the loop fetches at a time
        self.shares_prefixes = self.size > 1 if self.settings.share_prefixes is None else self.settings.share_prefixes
        if self.size == 1:
            return
        running, kind = accelerator.parallelism_config, accelerator.distributed_type
        if (kind == DistributedType.FSDP and not accelerator.is_fsdp2) or kind in ("MEGATRON_LM", "XLA"):
            raise ValueError('sp_backend="usp" runs under DDP, FSDP2 and DeepSpeed: for FSDP, set fsdp_version to 2')
        if accelerator.device.type == "cpu":
            # gloo's threads need the GIL to free a collective's tensors, and abort a Python that has begun to exit.
            atexit.register(time.sleep, 0.1)
        self.mesh = accelerator.torch_device_mesh["sp"]
        self.processes = Processes(accelerator.torch_device_mesh, tuple(running.dp_dim_names))
        self.share_generators("Accelerator")

    def share_generators(self, place: str) -> None:
        share_generators(self.processes.group, self.accelerator.device, {"the place in the script": place})

    def prepare_models(self, models: list[nn.Module]) -> None:
        """Those of one call. What the others may be there to serve goes first."""
        for model in sorted(models, key=lambda model: (not holds_a_plan(model), is_diffusion(model))):
            self.prepare_model(model)

    def prepare_model(self, model: nn.Module) -> None:
        """Runs once for a model, however often it is prepared and whatever wraps it by then.

        A module with nothing to shard, such as a head of its own or a diffusion model's text encoder, needs nothing.
        """
        if is_diffusion(model):
            return self._prepare_diffusion_model(model)
        settings, found = self.settings, [inner for _, inner in find_models(model)]
        if all(inner in self.prepared for inner in found):
            return
        if self.has_diffusion_model:
            self.prepared.update(found)
            return log_text_encoders(model)
        if settings.reduce_memory or settings.offload:
            reduce_memory(model, offload=bool(settings.offload), kernel=settings.kernel)
        if self.size > 1 or self.shares_prefixes:
            degrees = settings.ulysses_degree, settings.ring_degree
            parallelize(model, *degrees, share_prefixes=self.shares_prefixes, **self._options())
        if self.size > 1 and settings.seq_length is None:
            for attention in (backbone_of(inner).usp_sharding.attention for inner in found):
                if attention.plan is not None:
                    leave_open(attention, self.processes.across)
        self.prepared.update(found)

    def _prepare_diffusion_model(self, model: nn.Module) -> None:
        settings, found = self.settings, find_transformers(model)
        if all(inner in self.prepared for inner in found):
            return
        if self.prepared and not holds_a_plan(model):
            return log(f"{type(found[0]).__name__} declares no _cp_plan, so each rank runs all of it")
        if settings.reduce_memory or settings.offload or settings.share_prefixes:
            raise ValueError(
                "reduce_memory, offload and share_prefixes are for language models: turn them off, and call "
                f"enable_gradient_checkpointing() on the {type(found[0]).__name__}"
            )
        if self.size > 1:
            parallelize(model, settings.ulysses_degree, settings.ring_degree, **self._options())
        self.prepared.update(found)
        self.has_diffusion_model = True

    def allow_training(self, model: Any, evaluation_mode: bool) -> None:
        """Accelerate takes a model that it prepared for evaluation to be prepared for good, and never adds DDP."""
        if evaluation_mode and not getattr(model, "_is_accelerate_prepared", False):
            self.for_evaluation.add(model)
        elif not evaluation_mode and model in self.for_evaluation:
            self.for_evaluation.remove(model)
            model._is_accelerate_prepared = False
            if "_original_forward" in vars(model):  # or it would be put under autocast twice
                model.forward = vars(model).pop("_original_forward")

    def backward(self, stock: Callable[[], Any]) -> Any:
        self._require_model()
        try:
            result = stock()
        except Exception as error:
            end_job_unless_all_failed(self.processes.group, error)
            raise
        self.after_backward()
        return result

    def after_backward(self) -> None:
        """The GPU still has the queued end of backward to run, so the host has time for the next batch."""
        if self.coming and has_requests():
            work_ahead(self.coming.popleft())

    def _require_model(self) -> None:
        if not self.prepared:
            raise ValueError(
                'sp_backend="usp" has nothing to shard, since what was prepared holds no Transformers model and '
                "no diffusers transformer: prepare a frozen one too, with prepare_model(model, evaluation_mode=True), "
                "or in a model of your own call usp.USPAttention directly"
            )

    def _options(self) -> dict[str, Any]:
        settings = self.settings
        if self.size == 1:
            return {"group": ALONE, "kernel": settings.kernel or "auto"}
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

    def check_streams(self, *, ended: bool) -> None:
        """Raises unless the data has ended for all groups or for none. Only a stream split by its files ends apart."""
        if self.processes.across is None or not self.streams_may_end_apart:
            return
        try:
            agreement_of(self.processes.across).agree({"the end of the data": ended})
        except ValueError:
            raise ValueError(
                "one group's part of the stream ran out before another's, which would wait for it forever. With "
                "dispatch_batches=False, as SFTTrainer sets it, or device_placement=False, Accelerate splits a stream "
                "by its files: make it one file or equally long ones, or load the dataset without streaming"
            ) from None
