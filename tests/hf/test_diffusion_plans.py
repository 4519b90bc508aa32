"""A model of one's own needs only a plan. What cannot be sharded raises, on every rank."""

import copy
from datetime import timedelta
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers import transformer_wan
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from diffusion_models import assert_same, compare, flux, make, randomized, run, tokens
from hf_models import make_model
from manual import blocks
from ranks import run_ranks
from torch import nn

import usp
from usp.hf.diffusion.specs import spec_of


class Processor:
    _parallel_config = None

    def __call__(self, attn, x, text, **options):
        q, k, v = (each.unflatten(2, (2, 2)) for each in (attn.q(x), *attn.kv(x if text is None else text).chunk(2, 2)))
        config = self._parallel_config if text is None or attn.text_is_split else None
        return dispatch_attention_fn(q, k, v, parallel_config=config, **options).flatten(2)


class Attention(nn.Module):
    def __init__(self, width, text_is_split):
        super().__init__()
        self.q, self.kv, self.text_is_split = nn.Linear(4, 4), nn.Linear(width, 8), text_is_split
        self.processor, self.heads = Processor(), 2

    def forward(self, hidden_states, encoder_hidden_states=None, **options):
        return self.processor(self, hidden_states, encoder_hidden_states, **options)


class Own(diffusers.ModelMixin):
    def __init__(self, text_is_split=False, **options):
        super().__init__()
        self.own, self.cross, self.out = Attention(4, False), Attention(6, text_is_split), nn.Linear(4, 4)
        names = ["hidden_states", "encoder_hidden_states"][: 1 + text_is_split]
        self._cp_plan = {"": dict.fromkeys(names, ContextParallelInput(1)), "out": ContextParallelOutput(1)}
        self.options = options

    def forward(self, hidden_states, encoder_hidden_states, timestep, return_dict=False):
        x = hidden_states + self.own(hidden_states, **self.options)
        return (self.out(x + self.cross(x, encoder_hidden_states)),)


def _own_models():
    torch.manual_seed(0)
    compare(Own(scale=0.3), tokens(), 2)
    compare(Own(text_is_split=True), tokens(), 1, 2)
    compare(Own(attn_mask=torch.rand(2, 35) < 0.5), tokens(), 2)
    model, inputs = make("ltx")  # one processor for self-attention and cross-attention, set after the call
    expected = run(copy.deepcopy(model), inputs)
    usp.hf.parallelize(model, 2)
    model.set_attn_processor(type(model.transformer_blocks[0].attn1.processor)())
    model.set_attention_backend("native")
    assert_same(run(model, inputs, average=True), expected)
    shapes = []
    model.transformer_blocks[1].ff.register_forward_hook(lambda *args: shapes.append(args[2].shape[1]))
    model(**inputs)
    return shapes[0]


def test_a_plan_is_enough():
    assert sorted(run_ranks(2, _own_models)) == [17, 18]


def _manual():
    names = {}
    program = "\n".join(blocks("docs/diffusion.md")).replace("dist.destroy_process_group()", "")
    exec(program.replace("torch.cuda.is_available()", "False"), names)
    model = randomized(diffusers.LongCatImageTransformer2DModel.from_config(names["image_model"].config))
    model._cp_plan, model.usp_spec = names["image_model"]._cp_plan, names["image_model"].usp_spec
    inputs = {name: x for name, x in flux(text=1).items() if name != "pooled_projections"}
    compare(model, inputs, 2)
    return names["latents"]


def test_the_manual():
    assert torch.equal(*run_ranks(2, _manual, init=False))


def refused(message, function, *args, **kwargs):
    with pytest.raises((ValueError, TypeError), match=message):
        function(*args, **kwargs)


def sharded(case):
    model, inputs = make(case)
    usp.hf.parallelize(model, 2)
    return model, inputs


class LocalProcessor(WanAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        return WanAttnProcessor()(attn, hidden_states, *args)


def _refused_models():
    parallelize = usp.hf.parallelize
    refused("declares no _cp_plan", parallelize, diffusers.DiTTransformer2DModel(1, 8, num_layers=1))
    refused("not one of diffusers' transformers", parallelize, diffusers.AutoencoderTiny())
    refused("such as a pipeline's transformer", parallelize, object())
    for options, message in [({"is_causal": True}, "causal"), ({"attn_mask": torch.zeros(2, 35)}, "only a boolean")]:
        parallelize(model := Own(**options), 2)
        refused(message, model, **tokens())
    parallelize(model := Own(attn_mask=torch.ones(2, 35).bool()), 2)
    model.cross.forward = lambda x, _: model.own(x, attn_mask=torch.zeros(2, 35).bool())
    with pytest.raises(RuntimeError, match="different attention masks"):
        model(**tokens())
    model = Own()
    model.cross.text_is_split = True
    parallelize(model, 2)
    refused("cannot tell which tokens cross attends to", model, **tokens())
    model = Own()
    model._cp_plan["missing"] = ContextParallelOutput(1)
    refused("names missing", parallelize, model, 2)

    model, inputs = sharded("wan")
    refused("was called on its own", model.forward, **inputs)
    refused("has 35 tokens along dim 1 .* the latent has 34", model, **inputs | {"timestep": torch.rand(2, 34)})
    model.enable_cache(diffusers.FirstBlockCacheConfig())
    refused("would see one rank's tokens", model, **inputs)
    model.disable_cache()
    kept = []
    with model.blocks[0].register_forward_hook(lambda *args: kept.append(args[2])):
        refused("what a hook inside the model kept", lambda: model(**inputs).sample.sum() + kept[0].sum())
    model.set_attn_processor(LocalProcessor())
    refused("LocalProcessor of blocks.0.attn1 attended within one rank's tokens", model, **inputs)
    model, inputs = sharded("flux2")
    refused("kv_cache_mode does not work on shards", model, **inputs, kv_cache_mode="extract")
    parallelize(encoder := make_model(), 2)
    text = encoder(torch.ones(2, 11).long()).logits[..., :6]
    refused("unsharded.text_encoder", model, **inputs | {"encoder_hidden_states": text})


def _scripts_own_code():
    class Passing(diffusers.FluxTransformer2DModel):
        def forward(self, hidden_states, *args, **kwargs):
            return super().forward(2 * hidden_states, *args, **kwargs)

    model, inputs = make("flux")
    model.__class__ = Passing
    refused("The forward of Passing runs code that is not diffusers' own", usp.hf.parallelize, model, 2)
    model.usp_spec = spec_of(model)
    compare(model, inputs, 2)

    model, inputs = sharded("wan")
    for owner, name in [
        (model.blocks[1].attn1, "forward"),
        (WanAttnProcessor, "__call__"),
        (transformer_wan, "dispatch_attention_fn"),
    ]:
        with mock.patch.object(owner, name, lambda *args, **kwargs: None):
            refused("not diffusers' own", model, **inputs)
    with model.register_forward_pre_hook(lambda *_: None):
        refused("prepend=True", model, **inputs)
    with model.register_forward_pre_hook(lambda *_: None, prepend=True):
        loss = model(**inputs).sample.sum()
    refused("no second derivative", torch.autograd.grad, loss, [*model.parameters()], create_graph=True)
    with torch.autograd.forward_ad.dual_level():
        refused("forward-mode", model, **inputs)
    model.blocks[0].attn2.processor.reference = torch.ones(1, requires_grad=True)
    refused("blocks.0.attn2 holds a trainable tensor", model, **inputs)
    model, inputs = sharded("cogvideox")
    with mock.patch("torch.nn.functional.scaled_dot_product_attention"):
        refused("has been replaced", model, **inputs)


def test_a_scripts_own_code_inside_the_model_is_refused_until_it_vouches():
    run_ranks(2, _scripts_own_code)


def _different_inputs():
    rank, (model, inputs) = dist.get_rank(), sharded("wan")
    latents, timestep = inputs["hidden_states"], inputs["timestep"]
    one_token = latents.clone()
    one_token[0, 0, 0, 0, 0] += rank
    torch.manual_seed(rank)
    for changed in (latents + torch.randn_like(latents), latents.roll(rank, 0), one_token, latents + 0.01 * rank):
        refused("hidden_states differs between the ranks", model, **inputs | {"hidden_states": changed})
    refused("timestep differs between the ranks", model, **inputs | {"timestep": timestep + rank})
    refused("inputs of the same shapes", model, **inputs | {"hidden_states": latents[:, :, rank:]})
    model(**inputs).sample.sum().backward()
    refused("nothing has averaged it", torch.optim.SGD(model.parameters()).step)
    if rank == 0:
        with torch.no_grad(), mock.patch("usp.hf.diffusion.inputs.FIRST_RANK_WAITS", timedelta(seconds=0.2)):
            with usp.hf.unsharded(model):
                assert torch.equal(model(**inputs).sample, make("wan")[0](**inputs).sample)
            refused("On one rank alone, use", model, **inputs)
    dist.barrier()


def test_refusals():
    run_ranks(2, lambda: (_refused_models(), _different_inputs()))
