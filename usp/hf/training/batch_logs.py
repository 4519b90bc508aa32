"""GRPO and RLOO log a mean of each batch's means, so their `kl` and `entropy` depend on which rows share a batch.

Where rows train in other batches, the trainer's own loss is called again on its own batches, for the logs alone. The
model does not run then: the loss is handed the scores that the rows got in training.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from usp.hf.outputs.dispatch import gather
from usp.hf.patch import Overlay


class BatchLogs:
    """For one generation. `order` lists its rows as the trainer would batch them, and `trained` as they are."""

    def __init__(
        self, trainer: Any, rows: dict[str, Any], permute: Callable[..., Any], order: Tensor, trained: Tensor
    ) -> None:
        self.trainer, self.rows, self.permute = trainer, rows, permute
        self.own, self.trained = (each.chunk(trainer.args.steps_per_generation) for each in (order, trained))
        mask = rows["completion_mask"]
        self.scores = mask.new_zeros(2, *mask.shape, dtype=torch.float32)  # log-probabilities and entropies

    def loss(self, model: Any, inputs: dict[str, Any], batch: int) -> Tensor:
        """Of a batch that trains. It logs nothing."""

        def score(*args: Any, **kwargs: Any) -> Any:
            scored = self.trainer._get_per_token_logps_and_entropies(*args, **kwargs)
            both = torch.stack([gather(x.detach()).where(inputs["completion_mask"] != 0, 0) for x in scored[:2]])
            self.scores[:, self.trained[batch], : both.shape[2]] = both.float()
            return scored

        return self._loss(model, inputs, score, _metrics=defaultdict(lambda: defaultdict(list)))

    @torch.no_grad()
    def log(self, model: Any, batch: int) -> None:
        """One of the trainer's own batches, whose rows have all trained. Collective over the job."""
        inputs, scores = self.permute(self.rows, self.own[batch]), self.scores[:, self.own[batch]]
        if not (self.trainer.pad_to_multiple_of or inputs["completion_mask"][:, 1:].any()):
            # TRL trims such a batch to one column, and then averages over rows and not tokens.
            cut = [key for key, x in inputs.items() if getattr(x, "ndim", 0) > 1 and not key.startswith("prompt_")]
            inputs, scores = inputs | {key: inputs[key][:, :1] for key in cut}, scores[..., :1]
        self._loss(model, inputs, lambda *_, **__: (*scores, None))

    def _loss(self, model: Any, inputs: dict[str, Any], score: Callable[..., Any], **others: Any) -> Tensor:
        view = Overlay(self.trainer, _get_per_token_logps_and_entropies=score, **others)
        return type(self.trainer)._compute_loss(view, model, inputs)
