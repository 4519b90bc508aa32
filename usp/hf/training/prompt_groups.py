"""GRPO and RLOO shuffle their rows before they cut them into batches, which would leave few prompts to share.

This keeps a prompt's rows together. No row moves to another optimizer step, so the updates stay the same, and
`batch_logs` keeps the logs the same.
"""

import sys
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from usp.hf.log import log
from usp.hf.models.prefix_tree import SHORTEST_PREFIX
from usp.hf.patch import replaced, require
from usp.hf.training.batch_logs import BatchLogs

# GRPO's losses that weigh a row alike in whichever of a step's batches it is.
_ROW_BY_ROW = ("grpo", "sapo", "dr_grpo", "dapo", "cispo", "vespo", "luspo")
_HOMES = ("trl.trainer.grpo_trainer", "trl.trainer.rloo_trainer")


def keep_prompts_together(trainer: Any) -> None:
    """Once the trainer is built."""
    home = next((sys.modules[cls.__module__] for cls in type(trainer).__mro__ if cls.__module__ in _HOMES), None)
    if home is None or not hasattr(home, "permute_sequence_dict"):
        return
    require(trainer, "_compute_loss", "_get_per_token_logps_and_entropies", "_buffered_inputs")
    if reason := _why_batches_matter(trainer):
        log(f"rows stay in the trainer's own batches, where fewer share a prompt, since {reason} depends on the batch")
    else:
        groups = _PromptGroups(trainer, home)
        trainer._prepare_inputs, trainer._compute_loss = groups.prepare_inputs, groups.compute_loss


def by_prompt(prompts: Tensor, order: Tensor, steps: list[Any]) -> Tensor:
    """`order` lists the rows of `prompts`, and `steps` says which optimizer steps take each place in that list."""
    numbers: dict[bytes, int] = {}
    prompt_of = [numbers.setdefault(row.tobytes(), len(numbers)) for row in prompts.cpu().numpy()]
    runs = groupby(zip(steps, order.tolist(), strict=True), key=lambda place: place[0])
    return torch.tensor([row for _, run in runs for row in sorted((row for _, row in run), key=prompt_of.__getitem__)])


def _why_batches_matter(trainer: Any) -> str | None:
    owners = [trainer.compute_loss, trainer._compute_loss, trainer._prepare_inputs]
    reasons = {
        "a subclass's own loss or inputs perhaps": any(method.__module__ not in _HOMES for method in owners),
        "this loss_type": getattr(trainer, "loss_type", "grpo") not in _ROW_BY_ROW,
        "top_entropy_quantile": getattr(trainer, "top_entropy_quantile", 1) < 1,
        "the entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
        "the router's auxiliary loss": trainer.aux_loss_enabled,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


class _PromptGroups:
    steps: list[list[int]]  # for each batch of the current generation, the optimizer steps that take it
    logs: BatchLogs

    def __init__(self, trainer: Any, home: Any) -> None:
        self.trainer, self.home, self.permute = trainer, home, home.permute_sequence_dict
        self.stock_inputs, self.stock_loss = trainer._prepare_inputs, trainer._compute_loss
        self.accumulated = 0  # batches of this optimizer step so far. An epoch's last step may be short of some

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.home, permute_sequence_dict=self._permute_by_prompt):
            return self.stock_inputs(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        """Logging is collective, so what is logged when depends on the steps alone, and not on a group's rows."""
        trainer = self.trainer
        if not any(inputs is batch for batch in trainer._buffered_inputs or ()):  # as in evaluation
            return self.stock_loss(model, inputs)
        self.accumulated = 0 if trainer.accelerator.sync_gradients else self.accumulated + 1
        batch = trainer._step % len(self.steps)
        mixed = [other for other, steps in enumerate(self.steps) if steps == self.steps[batch]]
        if len(mixed) == 1:
            return self.stock_loss(model, inputs)
        loss = self.logs.loss(model, inputs, batch)
        for other in mixed if batch == mixed[-1] else ():
            self.logs.log(model, other)
        return loss

    def _permute_by_prompt(self, rows: dict[str, Any], order: Tensor) -> Any:
        self.steps, trained = self._steps(), order
        has_images = rows.get("images") is not None  # such rows share nothing
        if not has_images and rows["prompt_mask"].sum(1).max() >= SHORTEST_PREFIX:
            places = [steps for steps in self.steps for _ in range(len(order) // len(self.steps))]
            trained = by_prompt(rows["prompt_ids"], order, places)
        self.logs = BatchLogs(self.trainer, rows, self.permute, order, trained)
        return self.permute(rows, trained)

    def _steps(self) -> list[list[int]]:
        """A generation's batches are run `num_iterations` times over, and a step takes several batches in a row."""
        trainer = self.trainer
        batches, accumulation = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
        first = self.accumulated - trainer._step % (batches * trainer.num_iterations)
        runs = range(first, first + batches * trainer.num_iterations, batches)
        return [[(start + batch) // accumulation for start in runs] for batch in range(batches)]
