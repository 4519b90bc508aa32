"""Training a sharded diffusion transformer gives the update of one process, with what scripts put around it."""

import copy
import pickle
from contextlib import nullcontext, suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusion_models import NAMED, assert_same, loss_of, make, mask, qwen, randomized, run, video
from hf_jobs import parallelism, update, use, weights, zero_config
from hf_models import gradients, make_model, relative_error
from peft import LoraConfig, get_peft_model
from ranks import run_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel

import usp
from usp.distributed import lone_failure


def lora(**options):
    return LoraConfig(
        **{"r": 2, "init_lora_weights": False, "target_modules": ["to_q", "to_k", "to_v", "proj_out"]} | options
    )


def blocks_of(model):
    return [block for name, child in model.named_children() if name.endswith("blocks") for block in child]


def without_zeros(grads, expected):
    """Reentrant checkpoints and compiled blocks give zeros, and not None, to weights that the loss does not use."""
    return {name: grad for name, grad in grads.items() if name in expected or grad.any()}


def _two_calls_and_one_backward():
    """The calls differ in lengths and masks, so a recompute with the wrong call's would show."""
    torch.manual_seed(1)
    batches = [qwen(mask(4, 11)), qwen(mask(9, 1)), qwen(mask(3, 5, text=5), shapes=((1, 5, 5),), text=5)]
    stock, _ = make("qwen")
    sum(loss_of(stock(**batch, return_dict=False)) for batch in batches).backward()
    for kind in ("diffusers", "reentrant", "wrappers"):
        model, _ = make("qwen")
        usp.hf.parallelize(model, 1, 3)
        if kind == "wrappers":
            apply_activation_checkpointing(model, check_fn=lambda m, blocks=blocks_of(model): m in blocks)  # noqa: B008
        else:
            reentrant = lambda module, *args: checkpoint(module, *args, use_reentrant=True)  # noqa: E731
            model.enable_gradient_checkpointing(reentrant if kind == "reentrant" else None)
        losses = [loss_of(model(**batch, return_dict=False)) for batch in batches[:2]]
        with usp.hf.unsharded(model):
            losses.append(loss_of(model(**batches[2], return_dict=False)))
        sum(losses).backward()
        actual = gradients(model, average=True)
        actual = {name.replace("._checkpoint_wrapped_module", ""): grad for name, grad in actual.items()}
        expected = gradients(stock)
        assert relative_error(without_zeros(actual, expected), expected) < 2e-5, kind


def test_checkpoints_recompute_their_own_call():
    run_ranks(3, lambda: (_two_calls_and_one_backward(), _checkpoint_of_the_whole_model()))


def _adapters():
    def add(model, **options):
        model.add_adapter(lora(**options))
        return model

    def wrap(model):
        return get_peft_model(model, lora())

    def save_the_head(model):
        return add(model, target_modules=["to_q"], modules_to_save=["proj_out"])

    for adapt in (add, wrap, save_the_head):
        stock, inputs = make("wan")
        expected = run(adapt(stock), inputs)
        before = adapt(make("wan")[0])
        attention = usp.hf.parallelize(before, 2)
        assert_same(run(before, inputs, average=True), expected, adapt)
        assert attention.kernel_name
        after, _ = make("wan")
        usp.hf.parallelize(after, 2)
        assert_same(run(adapt(after), inputs, average=True), expected, adapt)


def _copies_and_direct_gradients():
    model, inputs = make("flux")
    expected = run(copy.deepcopy(model), inputs)
    usp.hf.parallelize(model, 2)
    assert_same(run(copy.deepcopy(model), inputs, average=True), expected)
    assert_same(run(pickle.loads(pickle.dumps(model)), inputs), expected)
    named = dict(model.named_parameters())
    grads = torch.autograd.grad(loss_of(model(**inputs, return_dict=False)), list(named.values()))
    assert relative_error(dict(zip(named, grads, strict=True)), expected[1]) < 2e-5


def test_adapters_copies_and_autograd_grad():
    run_ranks(2, lambda: (_adapters(), _copies_and_direct_gradients()))


def _checkpoint_of_the_whole_model():
    """With two steps of denoising, the second on the output of the first."""

    def two_steps(model, inputs):
        latents = inputs["hidden_states"]
        for _ in range(2):
            named = inputs | {"hidden_states": latents, "return_dict": False}
            latents = checkpoint(lambda named=named: model(**named), use_reentrant=False)[0].mul_(0.5)
        loss_of([latents]).backward()

    (stock, _), (model, inputs) = make("wan"), make("wan")
    model.enable_gradient_checkpointing()
    usp.hf.parallelize(model, 1, 3)
    for each in (stock, model):
        two_steps(each, inputs)
    assert relative_error(gradients(model, average=True), gradients(stock)) < 2e-5


def _dropout():
    """Each token has its own dropout, a recompute repeats it, and the ranks then draw the same noise again."""
    results = []
    for checkpoints in (False, True):
        model, inputs = make("wan")
        model.add_adapter(lora(lora_dropout=0.5))
        if checkpoints:
            model.enable_gradient_checkpointing()
        usp.hf.parallelize(model, 2)
        dropped = []
        dropout = model.blocks[0].attn1.to_q.lora_dropout.default
        dropout.register_forward_hook(lambda *args, seen=dropped: seen.append((args[2] == 0).tolist()[0][0]))
        results.append(run(model.train(), inputs, average=True))
    assert_same(*results)
    return dropped[0], torch.rand(3).tolist()


def test_dropout():
    (first, noise), (second, other_noise) = run_ranks(2, _dropout)
    assert first != second and noise == other_noise


def _train(model, steps=2):
    """As scripts do it: noise and timesteps are drawn in the loop."""
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weights(model)
    for _ in range(steps):
        inputs = video()
        noise = torch.randn_like(inputs["hidden_states"])
        output = model(inputs["hidden_states"] + noise, inputs["timestep"], inputs["encoder_hidden_states"]).sample
        (output - noise).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return update(weights(model), before)


def _train_with_a_seed_for_each_rank(wrapper):
    model, _ = make("wan")
    model.enable_gradient_checkpointing()
    torch.manual_seed(7 + dist.get_rank())
    usp.hf.parallelize(model, 1, 2)
    if wrapper == "ddp":
        return _train(DistributedDataParallel(model))
    for module in (*model.blocks, model):
        fully_shard(module)
    return _train(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_seed_for_each_rank(wrapper):
    model, _ = make("wan")
    torch.manual_seed(7)
    expected = _train(model)
    for actual in run_ranks(2, _train_with_a_seed_for_each_rank, wrapper):
        assert relative_error(actual, expected) < 1e-4


def _accelerate_loop(wrapper, sp):
    """A diffusers script: LoRA, a seed for each process, and noise and timesteps that are drawn in the loop."""
    use(wrapper, **({"FSDP_ACTIVATION_CHECKPOINTING": "true"} if wrapper == "fsdp" else {}))
    options = {}
    if wrapper.startswith("zero"):
        from accelerate import DeepSpeedPlugin

        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=zero_config(wrapper))
    accelerator = Accelerator(cpu=wrapper == "ddp", parallelism_config=parallelism(wrapper, sp), **options)
    model, loader = _model_and_data()
    before, optimizer = weights(model), torch.optim.SGD([w for w in model.parameters() if w.requires_grad], 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    set_seed(7, device_specific=True)
    drawn = []
    for latents, text in loader:
        drawn.append((torch.randn_like(latents), 999 * torch.rand(1)))
        accelerator.backward(_denoising_loss(model, latents, text, *drawn[-1]))
        optimizer.step()
        optimizer.zero_grad()
    assert accelerator.unwrap_model(model).usp_sharding.attention.kernel_name
    return update(weights(model), before), drawn


def _model_and_data():
    model, _ = make("wan")
    model.add_adapter(lora())
    return model, DataLoader([(torch.randn(4, 5, 2, 14), torch.randn(11, 6)) for _ in range(4)])


def _denoising_loss(model, latents, text, noise, timestep):
    return (model(latents + noise, timestep, text).sample - noise).square().mean()


@pytest.mark.parametrize("wrapper", ["ddp", *(pytest.param(x, marks=pytest.mark.slow) for x in ("fsdp", "zero2"))])
def test_accelerate(wrapper):
    updates, drawn = zip(*run_ranks(4, _accelerate_loop, wrapper, 2, init=False), strict=True)
    assert not torch.equal(drawn[0][0][0], drawn[2][0][0])  # the two groups have noise of their own
    model, loader = _model_and_data()
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
    for i, batch in enumerate(loader):
        step, group = divmod(i, 2)
        (_denoising_loss(model, *batch, *drawn[2 * group][step]) / 2).backward()
        if group == 1:
            optimizer.step()
            optimizer.zero_grad()
    for actual in updates:
        assert relative_error(actual, update(weights(model), before)) < 1e-4


def _what_accelerate_shards():
    from diffusers import DiTTransformer2DModel

    def accelerator(**settings):
        return Accelerator(cpu=True, parallelism_config=parallelism("ddp", 2, **settings))

    def is_sharded(model):
        return any("usp_sharding" in vars(module) for module in model.modules())

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    models = [CLIPTextModel(CLIPTextConfig(**sizes)), make_model(), make("wan")[0]]
    assert list(map(is_sharded, accelerator().prepare(*models))) == [False, False, True]
    head = randomized(DiTTransformer2DModel(1, 8, num_layers=1))
    with pytest.raises(ValueError, match="DiTTransformer2DModel declares no _cp_plan"):
        accelerator().prepare(head)
    assert list(map(is_sharded, accelerator().prepare(head, make_model()))) == [False, True]


def test_text_encoders_stay_whole_and_so_does_a_language_models_diffusion_head():
    run_ranks(2, _what_accelerate_shards, init=False)


def _reduce_memory():
    accelerator = Accelerator(cpu=True, parallelism_config=parallelism("ddp", 2, reduce_memory=True))
    with pytest.raises(ValueError, match="are for language models"):
        accelerator.prepare(make("wan")[0])


def test_reduce_memory_is_refused():
    run_ranks(2, _reduce_memory, init=False)


def _compiled(case, whole, backend="aot_eager"):
    model, inputs = make(case)
    expected = run(copy.deepcopy(model), inputs)
    model.enable_gradient_checkpointing()
    usp.hf.parallelize(model, 2)
    if whole:
        model.compile(backend=backend)
    else:
        for block in blocks_of(model):
            block.compile(backend=backend, fullgraph=case not in ("qwen", "hunyuan"))
    output, grads, of_inputs = run(model, inputs, average=True)
    assert_same((output, without_zeros(grads, expected[1]), of_inputs), expected, case)


def _compiled_for_any_length():
    model, _ = make("wan")
    stock, graphs = copy.deepcopy(model), []
    usp.hf.parallelize(model, 1, 2)
    model.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True)
    for frames in (5, 7, 11):
        inputs = video(frames)
        for each in (model, stock):
            each.zero_grad()
        assert_same(run(model, inputs, average=True), run(stock, inputs))
    return ["usp.attention" in graph.code for graph in graphs]


@pytest.mark.slow
def test_blocks_compile_once_for_all_lengths():
    for graphs in run_ranks(2, _compiled_for_any_length):
        assert sum(graphs) == 1 and len(graphs) <= 2  # the hook that cuts the shard may have one of its own


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "model"])
@pytest.mark.parametrize("case", [*NAMED, "qwen, no mask", "cogvideox, absolute positions"])
def test_compiled(case, whole):
    run_ranks(2, _compiled, case, whole)


@pytest.mark.slow
def test_inductor():
    run_ranks(2, _compiled, "wan", False, "inductor", timeout=550)


def _autocast():
    for case in NAMED:
        model, inputs = make(case)
        exact = run(copy.deepcopy(model), inputs)
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        rounded = run(model, inputs)
        model.zero_grad()
        usp.hf.parallelize(model, 1, 2)
        worst = max(relative_error(x, y) for x, y in zip(rounded, exact, strict=True))
        assert_same(run(model, inputs, average=True), exact, case, limit=2 * worst)


@pytest.mark.slow
def test_autocast_rounds_no_more_than_twice_as_much_as_one_process():
    run_ranks(2, _autocast)


def _skipping_bad_batches(in_backward):
    (model, inputs), (stock, _) = make("wan"), make("wan")
    usp.hf.parallelize(model, 1, 2)
    lone_failure.PATIENCE = timedelta(seconds=2)

    def step(fails):
        failure = {"side_effect": torch.OutOfMemoryError("no room")}
        with mock.patch("torch.nn.functional.gelu", **failure) if fails and not in_backward else nullcontext():
            loss = loss_of(model(**inputs, return_dict=False))
        if fails:
            loss.register_hook(lambda _: mock.Mock(**failure)())
        loss.backward()

    with pytest.raises(torch.OutOfMemoryError):  # on all ranks, so the loop may go on
        step(fails=True)
    assert_same(run(model, inputs, average=True), run(stock, inputs))
    with suppress(Exception):
        step(fails=dist.get_rank() == 1)


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_exception_on_one_rank_ends_the_job(in_backward):
    with pytest.raises(AssertionError, match=r"FailedAlone: rank \d raised"):
        run_ranks(2, _skipping_bad_batches, in_backward, timeout=30)
