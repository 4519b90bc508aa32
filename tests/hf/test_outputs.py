"""What a sharded output cannot give raises with the cause, and a group's random numbers are shared or apart."""

import contextlib
import copy
import gc
import io
import random
import weakref
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hf_models import documents, gradients, make_model, packed, padded, relative_error
from ranks import run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import usp
from usp.distributed import lone_failure
from usp.hf.models.hook_guard import LocalActivation
from usp.hf.outputs import collectives

PADDED, PACKED = padded(documents([17, 5, 30])), packed(documents([9, 31]))


def parallel(*args, **kwargs):
    model = make_model(*args, **kwargs)
    usp.hf.parallelize(model)
    return model


def _reading_padding():
    model = parallel()
    inputs = {key: PADDED[key] for key in ("input_ids", "attention_mask")}
    at_once = [
        lambda logits: logits.logsumexp(-1).square().mean(),
        lambda logits: (logits.logsumexp(-1) - 100).relu().sum(),  # which has no gradient to show it
        lambda logits: logits.max(1).values,
        lambda logits: (logits - torch.ones(logits.shape)).square().mean(),
        lambda logits: F.cross_entropy(logits.flatten(0, 1), PADDED["input_ids"].flatten()),
    ]
    for loss in at_once:
        for grad in (True, False):
            with torch.set_grad_enabled(grad), pytest.raises(ValueError, match="outputs at padding"):
                loss(model(**inputs).logits)
    wrong_mask = (torch.arange(30) < 20).expand(3, 30)
    for loss in [lambda x: x.cumsum(1).square().sum(), lambda x: (x.square() * wrong_mask[..., None]).sum()]:
        with pytest.raises(ValueError, match="outputs at padding"):
            loss(model(**inputs).logits).backward()
    frozen = model(**inputs).logits.detach()
    with pytest.raises(ValueError, match="outputs at padding"):
        (torch.nn.Conv1d(64, 1, 3, padding=1)(frozen.mT)[:, 0] * PADDED["attention_mask"]).sum().backward()
    assert torch.ones_like(frozen).sum() == frozen.numel()


def test_a_loss_that_depends_on_padding_raises():
    run_ranks(2, _reading_padding)


def _edits():
    reference = make_model()
    model = copy.deepcopy(reference)
    usp.hf.parallelize(model)
    for each in (model, reference):
        logits = each(**PACKED, use_cache=False).logits
        shifted, frozen = logits[:, :-1], logits.detach()
        logits.div_(2)
        shifted[:, 3:].mul_(3)
        logits[:, :, 5] += 1
        logits[0, 7] = 0
        with torch.no_grad():
            logits.clamp_(max=2)
        (shifted.square().mean() + (logits * frozen).mean()).backward()
    assert relative_error(gradients(model, average=True), gradients(reference)) < 1e-4

    logits = model(**PACKED).logits
    logits.flatten()[:3].zero_()
    with pytest.raises(ValueError, match=r"view from flatten.*out of place"):
        logits.sum()


def test_edits_reach_every_view_or_raise():
    run_ranks(2, _edits)


def _too_large_or_out_of_reach():
    logits = parallel()(**PACKED).logits
    tight = dist.get_rank() == 1
    with mock.patch.multiple(collectives, CHECK_MEMORY_ABOVE=0, free_device_bytes=lambda _: 1000 if tight else 10**9):
        assert logits.logsumexp(-1).shape == (1, 40)
        with pytest.raises(MemoryError, match=r"cumsum needs a sharded output of shape \[40, 64\].*vocabulary axis"):
            logits.cumsum(1)
    for use in (lambda: logits.data_ptr(), lambda: dist.all_reduce(logits)):
        with pytest.raises(ValueError, match=r"usp\.hf\.gather"):
            use()
    assert type(usp.hf.gather(logits)) is torch.Tensor
    assert logits.detach().cpu().numpy().shape == (1, 40, 64)
    if dist.get_rank() == 0:
        assert "[1, 40, 64]" in f"{logits}"


def test_a_gather_that_cannot_fit_names_the_operation():
    run_ranks(2, _too_large_or_out_of_reach)


def _read_alone(then):
    model = parallel()
    output = model(**PACKED)
    if then == "private generator":
        picks = torch.randperm(40, generator=torch.Generator().manual_seed(dist.get_rank()))[:8]
        with pytest.raises(ValueError, match="with the same indices"):
            output.logits[0, picks].mean()
    elif dist.get_rank() == 0:
        collectives.FIRST_RANK_WAITS = timedelta(seconds=1 if then == "silence" else 30)
        with pytest.raises(ValueError, match="Compute the value on every rank"):
            output.logits.argmax(-1)
    elif then != "silence":
        lone_failure.PATIENCE = timedelta(seconds=2)
        kind = lone_failure.FailedAlone if then == "backward" else ValueError
        with pytest.raises(kind, match=r"read the model's outputs alike|do not all call the model"):
            output.loss.backward() if then == "backward" else model(**PACKED)


@pytest.mark.parametrize("then", ["backward", "next batch", "silence", "private generator"])
def test_an_output_that_ranks_read_differently_raises(then):
    run_ranks(2, _read_alone, then, timeout=60)


def _random_numbers():
    model = parallel("gpt2")
    model.transformer.drop.p = 0.5
    dropped = []
    model.transformer.drop.register_forward_hook(
        lambda _, args, out: dropped.extend(map(tuple, (out[0] == 0).tolist()))
    )
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(dist.get_rank())
    for _ in range(2):
        hidden = model(**PACKED, output_hidden_states=True).hidden_states[-1]
    outside = usp.hf.gather(F.dropout(hidden, 0.5))[0] == 0
    return dropped + list(map(tuple, outside.tolist())) * (dist.get_rank() == 0), (
        random.random(),
        np.random.rand(),
        torch.rand(()).item(),
    )


def test_ranks_share_random_numbers_and_each_token_has_its_own_dropout():
    (masks, numbers), (more_masks, same_numbers) = run_ranks(2, _random_numbers)
    assert numbers == same_numbers
    assert len(set(masks + more_masks)) == 3 * 40


def _decoding():
    reference = make_model(attention="sdpa").eval()
    model, prompt = copy.deepcopy(reference), PACKED["input_ids"]
    usp.hf.parallelize(model)
    with torch.no_grad():
        cache = model(prompt[:, :-1], use_cache=True).past_key_values
        last = model(prompt[:, -1:], past_key_values=cache).logits
        torch.testing.assert_close(last, reference(prompt).logits[:, -1:], rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(usp.hf.gather(model(prompt, logits_to_keep=1).logits), last, rtol=1e-4, atol=1e-4)
        with pytest.raises(ValueError, match="pass use_cache=True"):
            model(prompt[:, -1:], past_key_values=model(prompt[:, :-1]).past_key_values)
    with torch.inference_mode():
        logits = model(prompt).logits
        logits[:, -1] /= 2
        assert torch.equal(logits[:, -1].argmax(-1), last[:, 0].argmax(-1))


def test_decoding_by_hand():
    run_ranks(2, _decoding)


def _hooks_inside():
    model, kept, probe = parallel("mixtral"), [], torch.nn.Linear(48, 1)
    layer = model.model.layers[0]
    keeping = [
        lambda: layer.register_forward_hook(lambda _, args, out: kept.append(out.square().mean())),
        lambda: layer.register_forward_hook(lambda _, args, out: kept.append(args[0])),
        lambda: layer.mlp.register_forward_pre_hook(lambda _, args: kept.append(args[0])),
        lambda: layer.mlp.gate.register_forward_hook(lambda _, args, out: kept.append(out[0])),
    ]
    for register in keeping:
        with register():
            output = model(**PACKED, output_hidden_states=True)
        output.loss.backward(retain_graph=True)
        assert kept[-1].norm().item() > 0  # looking is allowed
        for loss in (lambda: output.loss + kept[-1].sum(), lambda: kept[-1].sum().backward()):  # noqa: B023
            with pytest.raises(ValueError, match=r"what a hook inside the model kept.*output_hidden_states"):
                loss()
    with layer.register_forward_hook(lambda _, args, out: kept.append(out)), torch.no_grad():
        model(**PACKED)
    with pytest.raises(ValueError, match="what a hook inside the model kept"):
        probe(kept[-1])
    for use in (lambda x: x.register_hook(print), torch.Tensor.retain_grad, lambda x: torch.autograd.grad(x.sum(), x)):
        with pytest.raises(ValueError, match="comes through the later layers"):
            use(model(**PACKED, output_hidden_states=True).hidden_states[1])
    with (
        layer.register_forward_hook(lambda _, args, out: out[:, -1].zero_()),
        pytest.raises(ValueError, match="position"),
    ):
        model(**PACKED)


def test_what_would_take_one_shard_for_a_layers_whole_output_raises():
    make_model("mixtral")
    run_ranks(2, _hooks_inside)


def _edited(h, key, value=1.0):
    h = h.clone()
    h[key] = value
    return h


V = torch.linspace(-1, 1, 48)
BY_POSITION = [
    lambda h: _edited(h, (torch.arange(1), torch.tensor([3]))),
    lambda h: _edited(h, (slice(None), [0, 1, 2])),
    lambda h: h[0][-1].zero_(),
    lambda h: h.data[:, -1].zero_(),
    lambda h: h.view(1, h.shape[1], 6, 8)[:, -1].zero_(),
    lambda h: h.mT[..., 0].zero_(),
    lambda h: torch.cat(h.chunk(2, dim=1)[::-1], dim=1),
    lambda h: h.index_add(1, torch.tensor([3]), V[None, None]),
    lambda h: h + torch.arange(h.shape[1])[:, None],
    lambda h: h - h.cpu().mean(1, keepdim=True),
    lambda h: h / h.norm(),
    lambda h: (h @ h.mT) @ h,
    lambda h: h + _edited(h.new_zeros(h.shape), (slice(None), -1)),
    lambda h: h + _edited(h.new_zeros(h.shape[1]), -1)[:, None],
    lambda h: h.roll(1, 1),
    lambda h: h / h[h > 0].mean(),
    lambda h: h / h.masked_select(h > 0).mean(),
    lambda h: h - h[:, h[0, :, 0] > 0].mean(1),
    lambda h: h / h.view(h.numel() // 8, 8).std(),
    lambda h: h / h.detach().unique().max(),
    lambda h: h.cumsum(-2),
    lambda h: h[0].sub_(h.mean(1)) is None or None,
]
ALIKE = [
    lambda h: h - (h @ V)[..., None] * V.to(h) / 20,
    lambda h: F.normalize(h, dim=-1) * h.norm(dim=-1, keepdim=True).sqrt(),
    lambda h: _edited(h, (..., [3, 5])),
    lambda h: _edited(h, h[..., 0] > 0, V),
    lambda h: _edited(h, h[..., 0] > 0, F.normalize(h[h[..., 0] > 0], dim=-1)),
    lambda h: h.view(h.numel() // 8, 8).softmax(-1).view(h.shape),
    lambda h: _edited(h.reshape(1, h.shape[1], 6, 8), (slice(None), slice(None), 2)).view(h.shape),
    lambda h: torch.cat(h.chunk(2, dim=-1)[::-1], dim=-1).cumsum(-1) / 4,
    lambda h: F.linear(h.flatten(0, 1), V.diag(), V).view_as(h) + h.new_ones(48),
    lambda h: torch.zeros(2, *h.shape).__setitem__(0, h.detach()) or h,
    lambda h: (h * 2, h.mean(1).max())[0].to(h.dtype),
    lambda h: h + _edited(h.new_zeros(h.shape), (..., 3)),
]
OUTSIDE_TORCH = [
    lambda h: h / h.norm().item(),
    lambda h: h / 2 if h.abs().max() > 0 else h,
    lambda h: (h * 2, h * 3)[bool(h.sum() > 0)],
    lambda h: h.sub_(float(h.detach().mean())) is None or None,
    lambda h: h - torch.from_numpy(h.detach().numpy().mean(1)),
    lambda h: torch.tensor(h.detach().numpy().cumsum(1)),
    lambda h: setattr(h, "data", torch.from_numpy(h.detach().numpy().cumsum(1))),
    lambda h: h / h[h > 0].max().item(),
    lambda h: h / torch.tensor(h.detach().norm()),
    lambda h: h / copy.deepcopy(h.detach().norm()),
    lambda h: h / [running := torch.zeros(()), running.copy_(h.detach().norm())][0],
    lambda h: h if torch.allclose(h, h * 2) else h / 2,
]


def _hooks_that_change_tokens():
    model, stock, batch = parallel(), make_model(), packed(documents([96]))  # as many tokens a rank as features
    for change in ALIKE:
        for each in (model, stock):
            each.zero_grad()
            with each.model.layers[0].register_forward_hook(lambda _, args, h, change=change: change(h)):
                each(**batch).loss.backward()
        assert relative_error(gradients(model, average=True), gradients(stock)) < 1e-4
        LocalActivation.has_been_read_out = False  # as in a new job
    for change in (*BY_POSITION, *OUTSIDE_TORCH):
        cause = "as numbers or in NumPy" if change in OUTSIDE_TORCH else r"tokens by (their )?position"
        hook = model.model.layers[0].register_forward_hook(lambda _, args, h, change=change: change(h))
        with hook, pytest.raises(ValueError, match=cause):
            model(**batch)
        LocalActivation.has_been_read_out = False  # as in a new job


def _skipping_a_layer():
    model = parallel()
    model.model.layers[0].register_forward_hook(lambda _, args, h: args[0] if h.abs().max() > 0 else None)
    with pytest.raises(ValueError, match="as numbers or in NumPy"):
        model(**PADDED)


def test_a_hook_cannot_skip_a_layer_by_one_ranks_values():
    run_ranks(2, _skipping_a_layer)


def _backward_from_different_passes():
    model = parallel()
    for step in range(3):
        losses = [model(**packed(documents([9 + step, 20], seed))).loss for seed in (0, 1)]
        with pytest.raises(ValueError, match="the forward pass") if step == 2 else contextlib.nullcontext():
            losses[step == 2 and torch.distributed.get_rank()].backward()


def test_backward_from_different_passes_raises_on_every_rank():
    run_ranks(2, _backward_from_different_passes, timeout=60)


def _number_for_a_later_hook(is_read_in_hook, in_place):
    model, batch, kept = parallel(), packed(documents([96])), []
    keep = (lambda h: h.norm().item()) if is_read_in_hook else (lambda h: h.detach().norm())
    model.model.layers[0].register_forward_hook(lambda _, args, h: kept.append(keep(h)))
    torch.testing.assert_close(model(**batch).loss, make_model()(**batch).loss)
    norm = float(kept[0])
    model.model.layers[1].register_forward_hook(lambda _, args, h: h.div_(norm) if in_place else h / norm)
    with pytest.raises(ValueError, match="as numbers or in NumPy"):
        model(**batch)


@pytest.mark.parametrize("is_read_in_hook, in_place", [(True, True), (False, False)])
def test_one_ranks_number_cannot_reach_the_model_through_a_later_hook(is_read_in_hook, in_place):
    run_ranks(2, _number_for_a_later_hook, is_read_in_hook, in_place)


def test_a_hook_may_change_each_token_alike_but_not_by_its_position_or_by_others():
    run_ranks(2, _hooks_that_change_tokens)


def _hooks_on_heads_and_routers():
    def loss(family, place, change, sharded=True):
        model = make_model(family)
        if sharded:
            usp.hf.parallelize(model, 1, 2)
        model.model.layers[0].get_submodule(place).register_forward_hook(lambda _, args, out: change(out))
        return model(**PADDED).loss

    def router(axis):
        return lambda out: (out[0], out[1] / out[1].mean(axis, keepdim=True), out[2])

    def heads(axis):
        return lambda out: out - out.mean(axis, keepdim=True)

    def look(out):
        seen.extend([*map(int, out[2].flatten()), out[1][torch.where(out[2] == 0)].mean()])

    def boost(out):
        out[1][torch.where(out[2] == 1)] *= 2

    seen = []
    for change in look, boost:
        torch.testing.assert_close(*(loss("mixtral", "mlp.gate", change, sharded) for sharded in (True, False)))
        LocalActivation.has_been_read_out = False  # as in a new job
    for family, place, change, tokens in (
        ("mixtral", "mlp.gate", router, 0),
        ("mixtral", "mlp.experts.act_fn", heads, 0),
        ("qwen3", "self_attn.q_norm", heads, 1),
    ):
        torch.testing.assert_close(loss(family, place, change(-1)), loss(family, place, change(-1), sharded=False))
        with pytest.raises(ValueError, match="by other tokens"):
            loss(family, place, change(tokens))
    for by_position in (
        lambda out: out[1].__setitem__(0, 0.5),
        lambda out: out[1][:3].mul_(0.5) is None or None,
        lambda out: (out[0], out[1], out[2][0].expand_as(out[2])),
        lambda out: (out[0], out[1] * out[1][-1], out[2]),
    ):
        with pytest.raises(ValueError, match="by their position"):
            loss("mixtral", "mlp.gate", by_position)


def test_hooks_are_guarded_on_tensors_of_two_and_four_axes():
    run_ranks(2, _hooks_on_heads_and_routers)


def _hooks_with_side_effects():
    def double(_, args, kwargs):
        kwargs["hidden_states"] = 2 * kwargs["hidden_states"]

    def require_grad(_, args, out):
        out.requires_grad_(True)

    models = parallel(), make_model()
    for model in models:
        embedding, layers = model.model.embed_tokens.requires_grad_(False), model.model.layers
        embedding.register_forward_hook(require_grad)
        layers[1].self_attn.register_forward_pre_hook(double, with_kwargs=True)
        layers[0] = checkpoint_wrapper(layers[0], CheckpointImpl.REENTRANT)
        model(**PADDED, use_cache=False).loss.backward()
    assert any("layers.0" in name for name in gradients(models[0]))
    assert relative_error(gradients(models[0], average=True), gradients(models[1])) < 1e-4


def test_a_hook_may_edit_its_keywords_or_have_an_output_require_a_gradient():
    run_ranks(2, _hooks_with_side_effects)


def _hook_on_joined_rows():
    model, kept = make_model(), []
    usp.hf.parallelize(model)
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: kept.append(out))
    model(**padded(documents([20, 20])))
    with pytest.raises(ValueError, match="picks tokens by position"):
        kept[0][:, -1]


def test_hooks_are_guarded_on_one_rank_too():
    run_ranks(1, _hook_on_joined_rows)


def _gradients_that_a_script_sees():
    results = []
    for model in (parallel(), make_model()):
        model.gradient_checkpointing_enable()
        vector, seen = torch.linspace(-1, 1, 48, requires_grad=True), []
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, out, vector=vector: out + vector)
        model.lm_head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        if dist.get_rank() == 0:
            model.model.norm.weight.register_hook(seen.append)
        loss = model(**PADDED).loss
        (returned,) = torch.autograd.grad(loss, model.model.embed_tokens.weight, retain_graph=True)
        loss.backward()
        results.append(
            gradients(model, average=True) | {"vector": vector.grad, "returned": returned} | dict(enumerate(seen))
        )
    assert relative_error(*results) < 1e-4


def test_a_steering_vector_hooks_on_weights_and_autograd_grad_get_whole_gradients():
    run_ranks(2, _gradients_that_a_script_sees)


def _seen_on_other_ways_back(model, teacher):
    """The first operand is another model's, or backward passes no collective."""
    inputs, mask = {key: PADDED[key] for key in ("input_ids", "attention_mask")}, PADDED["attention_mask"][..., None]
    (names, weights), seen = zip(*model.named_parameters(), strict=True), {}
    with torch.inference_mode():
        taught = teacher.requires_grad_(False)(**inputs).logits
        taught.argmax(-1)
    loss = (taught.clone().softmax(-1) * model(**inputs).logits.log_softmax(-1) * mask).sum()
    seen |= {f"distilled {name}": x for name, x in zip(names, torch.autograd.grad(loss, weights), strict=True)}
    logits = model(**inputs).logits
    products = torch.autograd.grad(logits, weights, torch.linspace(-1, 1, logits.shape[2]) * mask)
    seen |= {f"product {name}": x for name, x in zip(names, products, strict=True)}
    seen["weight of each token"] = torch.ones(mask.shape, requires_grad=True)
    (taught.clone() * seen["weight of each token"] * mask).sum().backward()
    seen["weight of each token"] = seen["weight of each token"].grad
    model.model.norm.weight.register_post_accumulate_grad_hook(lambda w: seen.update(accumulated=w.grad.clone()))
    model(**PADDED).loss.backward()
    return seen


def _other_ways_back():
    model = parallel()
    actual = _seen_on_other_ways_back(model, parallel("qwen2"))
    assert relative_error(actual, _seen_on_other_ways_back(make_model(), make_model("qwen2"))) < 1e-4
    fast = {name: weight.detach().clone().requires_grad_() for name, weight in model.named_parameters()}
    with pytest.raises(ValueError, match="functional_call"):
        torch.func.functional_call(model, fast, (), PADDED)


def test_gradients_are_whole_beside_a_teacher_in_inference_mode_and_in_hooks_after_accumulation():
    make_model("qwen2")
    run_ranks(2, _other_ways_back)


def _pickled():
    stock, model, file = make_model(), parallel(), io.BytesIO()
    torch.save(model, file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(model(**PADDED).logits) is torch.Tensor
    usp.hf.parallelize(model)
    assert type(model(**PADDED).logits) is not torch.Tensor
    torch.testing.assert_close(model(**PADDED).loss, stock(**PADDED).loss)


def test_a_pickled_model_runs_unsharded_until_it_is_parallelized_again():
    run_ranks(2, _pickled)


def _freed():
    model = parallel()
    for collects in (True, False):  # the first pass imports and caches
        gc.enable() if collects else gc.disable()
        output = model(**PADDED, output_hidden_states=True)
        stored = [weakref.ref(x.local.rows.untyped_storage()) for x in (output.logits, *output.hidden_states)]
        output.logits[:, :-1].div_(2)
        loss = output.loss + (output.logits.logsumexp(-1) * PADDED["attention_mask"]).sum()
        loss.backward()
        del output
    assert [storage() for storage in stored] == [None] * 4


def test_outputs_are_freed_without_the_garbage_collector():
    run_ranks(2, _freed)


def _never_averaged():
    model = parallel()
    late = model.model.norm.requires_grad_(False)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD)  # whose inner one differs by rank

    def step(called):
        optimizer.zero_grad()
        called(**PACKED).loss.backward()
        optimizer.step()

    for called, unfreezes in ((model, False), (wrapper, True)):
        step(wrapper)
        late.requires_grad_(unfreezes)
        with pytest.raises(ValueError, match="nothing has averaged it"):
            step(called)


def _unaveraged_in_other_ways():
    def outside_the_model(model):
        scale = torch.ones(48, requires_grad=True)
        model.requires_grad_(False).model.norm.forward = lambda x, stock=model.model.norm.forward: stock(x) * scale
        return [scale]

    def behind_a_reentrant_checkpoint(model):
        scale, mlp = torch.ones(48, requires_grad=True), model.requires_grad_(False).model.layers[0].mlp
        mlp.forward = lambda x, stock=mlp.forward: stock(x) * scale
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
        return [scale]

    def over_another_mesh(model):
        return list(
            fully_shard(model, mesh=init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "sp"))["dp"]).parameters()
        )

    def sparse(model):
        model.model.embed_tokens.sparse = True
        return [model.model.embed_tokens.weight]

    def closure(model, clipped):
        model(**PACKED).loss.backward()
        torch.nn.utils.clip_grad_norm_(clipped, 1e-3)

    for stepped in (
        outside_the_model,
        behind_a_reentrant_checkpoint,
        over_another_mesh,
        sparse,
        lambda model: [model.lm_head.weight],
    ):
        model = copy.deepcopy(parallel())
        weights = stepped(model)
        if stepped in (outside_the_model, behind_a_reentrant_checkpoint):
            usp.hf.parallelize(model)  # which compares the patch with one process
        with pytest.raises(ValueError, match="nothing has averaged it"):
            torch.optim.SGD(weights).step(partial(closure, model, [] if stepped is sparse else weights))


def _clipped_under_no_sync():
    """As Lightning does it, the last batch runs in the optimizer's closure."""
    models = parallel(), make_model()
    for model in models:
        wrapper, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters())
        with wrapper.no_sync():
            wrapper(**PADDED).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(closure=lambda wrapper=wrapper: wrapper(**PACKED, use_cache=False).loss.backward())
    assert relative_error(*map(gradients, models)) < 1e-4


def test_under_no_sync_a_script_sees_its_groups_gradients():
    run_ranks(2, _clipped_under_no_sync)


def test_gradients_that_nothing_averaged_raise_at_any_step():
    run_ranks(2, _never_averaged)
    run_ranks(2, _unaveraged_in_other_ways)
