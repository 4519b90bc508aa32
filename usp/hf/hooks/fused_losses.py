"""Shows sharded outputs to the custom autograd functions of DeepSpeed, Liger and TRL."""

from typing import Any

from usp.hf.patch import hook


def _on_sharded_outputs(module: str, function: str, rule: str, *options: Any) -> None:
    """Routes a custom autograd function to its rule in `usp.hf.outputs.fused`, if it is given a sharded output."""

    @hook(module, f"{function}.apply", optional=True)
    def apply(stock: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(type(x).__name__ == "ShardedTensor" for x in args) or kwargs:
            return stock(*args, **kwargs)
        from usp.hf.outputs import fused

        return getattr(fused, rule)(stock.__self__, stock, args, *options)


_on_sharded_outputs("deepspeed.runtime.zero.linear", "LinearFunctionForZeroStage3", "each_token", ("input",))
_on_sharded_outputs("liger_kernel.ops.cross_entropy", "LigerCrossEntropyFunction", "liger_cross_entropy")
_on_sharded_outputs(
    "liger_kernel.ops.fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", "liger_cross_entropy"
)
_on_sharded_outputs(
    "trl.kernels.chunked_logprob",
    "ChunkedLogProbFunction",
    "each_token",
    ("hidden", "targets", "support_ids", "score_ids"),
)
_on_sharded_outputs(
    "trl.kernels.logprob_entropy", "_LogProbEntropyFunction", "each_token", ("logits", "index", "row_mask")
)
_on_sharded_outputs(
    "trl.kernels.chunked_divergence",
    "ChunkedDivergenceFunction",
    "each_token",
    ("student_hidden", "teacher_hidden"),
    ("teacher_weight", "teacher_bias"),
)
