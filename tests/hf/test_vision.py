"""Vision-language models with images and video in the batch, against one process."""

import copy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import hf_loops
import hf_post_training
import hf_trainers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from hf_models import compare, documents, gradients, installed, padded, relative_error
from peft import LoraConfig, get_peft_model
from PIL import Image
from ranks import run_ranks
from tiny_models import VOCAB, WIDTH, tiny_model, with_media
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils._pytree import tree_leaves
from transformers import CLIPImageProcessorPil, LlavaProcessor, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import usp
from usp.hf.models import tested
from usp.hf.models.comparison import compare_with_stock

slow = pytest.mark.slow
# Accelerate 1.15 would look for CLIP's text layers too.
LAYERS_OF_LLAVA = "FSDP_TRANSFORMER_CLS_TO_WRAP", "LlamaDecoderLayer,CLIPEncoderLayer"
NAMED = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3", "llava_onevision", "internvl"]


def vision_model(family):
    return tiny_model("image-text", family)


def tower_of(model):
    return getattr(model.model, "visual", None) or model.model.vision_tower


def _shared_among_ranks(model, batches, degrees):
    """Returns, for each batch, the pixels that this rank's tower read and the tokens that it embedded."""
    pixels, tokens, reference = [], [], copy.deepcopy(model)
    reference.config.get_text_config()._attn_implementation = "eager"
    tower, embedding = tower_of(model), model.get_input_embeddings()
    stock_tower, stock_embedding = tower.forward, embedding.forward
    tower.forward = lambda *args, **kwargs: (
        pixels.append((args[0] if args else kwargs["pixel_values"]).detach()) or stock_tower(*args, **kwargs)
    )
    embedding.forward = lambda ids: tokens.append(ids.numel()) or stock_embedding(ids)
    tower.forward.__module__ = embedding.forward.__module__ = "transformers"  # a script's own code is treated apart
    compare(model, *batches, reference=reference, **degrees)
    return [float(x.double().square().sum()) for x in pixels], tokens


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in ("qwen3_vl", "gemma4") else slow) for name in installed(NAMED)]
)
def test_a_group_encodes_each_frame_once_and_embeds_each_token_once(family):
    model = vision_model(family)
    media = [medium for medium in ("image", "video") if family in tested.MEDIA[medium]]
    if family == "llava_onevision" and version("transformers").startswith("5.17."):  # where usp refuses its video
        media.remove("video")
    batches = [with_media(model, medium, count=12) for medium in media]
    results = run_ranks(4, _shared_among_ranks, model, batches, {"ulysses_degree": 2, "ring_degree": 2})
    whole = run_ranks(1, _shared_among_ranks, model, batches, {})[0]
    assert len(whole[0]) == len(batches) > 0
    for part, totals in enumerate(whole):
        shares = np.array([result[part] for result in results])
        assert shares.sum(0) == pytest.approx(totals) and (shares.max(0) < 0.4 * np.array(totals)).all()


def test_mistral_3_when_a_ranks_only_image_is_one_token():
    model = vision_model("mistral3")
    side, token = model.config.vision_config.patch_size * model.config.spatial_merge_size, model.config.image_token_id
    batch = padded([[5, 6, token, 7, 8, token, 9, 10]])
    batch |= {"pixel_values": torch.randn(2, 3, side, side), "image_sizes": torch.tensor([[side, side]] * 2)}
    run_ranks(2, partial(compare, ring_degree=2), model, batch)


def _features_under_dropout(model, batch):
    seen, tower = [], tower_of(model)
    for module in tower.modules():
        if isinstance(vars(module).get("dropout"), float):
            module.dropout = 0.5
    usp.hf.parallelize(model.train(), 1, 2)
    model.model.multi_modal_projector.register_forward_hook(lambda _, args, out: seen.append(out.sum().item()))
    model(**batch), model(**batch)
    return seen


def test_a_tower_that_every_rank_runs_draws_the_same_dropout_on_all():
    model = vision_model("llava")
    first, second = run_ranks(2, _features_under_dropout, model, with_media(model, "image"))
    assert first == second and first[0] != first[1]


def images_and_video(model):
    """In one batch, the images in the first two rows."""
    images, video = with_media(model, "image"), with_media(model, "video", count=2)
    length = max(batch["input_ids"].shape[1] for batch in (images, video))
    joined = images | video
    for key in images.keys() & video.keys():
        fill = -100 if key == "labels" else 0
        rows = (torch.nn.functional.pad(b[key], (0, length - b[key].shape[1]), value=fill) for b in (images, video))
        joined[key] = torch.cat(list(rows))
    return joined


def _unusual_batches(family):
    model = vision_model(family)
    both, one = images_and_video(model), with_media(model, "image", count=1)
    left = dict(both)
    for key in ("input_ids", "attention_mask", "labels", "mm_token_type_ids"):
        shifts = (both["attention_mask"] == 0).sum(1).tolist()
        left[key] = torch.stack([row.roll(shift) for row, shift in zip(both[key], shifts, strict=True)])
    left["labels"][left["attention_mask"].cumsum(1) == 1] = -100
    compare(model, both, one, left, ring_degree=3)

    frozen = get_peft_model(
        vision_model(family), LoraConfig(target_modules=".*language.*q_proj", init_lora_weights=False)
    )
    frozen.gradient_checkpointing_enable()
    compare(frozen, both, ulysses_degree=3, reference=copy.deepcopy(frozen))


@pytest.mark.parametrize(
    "family", ["qwen3_vl", *(pytest.param(x, marks=slow) for x in installed(["qwen2_5_vl", "gemma4"]))]
)
def test_images_beside_video_fewer_images_than_ranks_left_padding_and_a_frozen_tower(family):
    vision_model(family)
    run_ranks(3, _unusual_batches, family)


def _same_tokens_and_packs():
    model = vision_model("qwen3_vl")
    batch = with_media(model, "image", count=1)
    twice = {key: torch.cat([x[1:], x[1:]]) for key, x in batch.items() if x.shape[:2] == batch["input_ids"].shape}
    twice = {
        key: torch.cat([x, *[x * (key != "mm_token_type_ids") - 50 * (x == 100)] * 3], 1) for key, x in twice.items()
    }
    twice["pixel_values"] = torch.cat([batch["pixel_values"], batch["pixel_values"].flip(0)])
    twice["image_grid_thw"] = batch["image_grid_thw"].repeat(2, 1)
    assert twice["input_ids"].shape[1] > 40
    compare(copy.deepcopy(model), twice, ring_degree=2)

    rows = with_media(model, "image")
    real = rows["attention_mask"].bool()
    axes = model.model.get_rope_index(**{key: x for key, x in rows.items() if key not in ("labels", "pixel_values")})[0]
    text = torch.arange(real.shape[1]).expand_as(real)
    pack = {key: rows[key][real][None] for key in ("input_ids", "labels", "mm_token_type_ids")}
    pack |= {key: rows[key] for key in ("pixel_values", "image_grid_thw")}
    pack["position_ids"] = torch.cat([text[None], axes])[:, real][:, None]
    pack["labels"][pack["position_ids"][0] == 0] = -100
    compare(model, pack, stock_batches=[rows], ring_degree=2)


def test_rows_that_differ_only_in_their_images_and_packed_rows():
    vision_model("qwen3_vl")
    run_ranks(2, _same_tokens_and_packs)


class AcrossFrames(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0) / 2


def _trained_pixels_and_own_code():
    def own_module(model):
        model.model.multi_modal_projector.act = AcrossFrames()

    def own_hook(model):
        model.model.multi_modal_projector.register_forward_hook(lambda _, args, x: x.roll(1, 0) + x[:, :1])

    for change in (lambda model: None, own_module, own_hook):
        results = []
        for is_sharded in (True, False):
            change(model := vision_model("llava"))
            batch = with_media(model, "image", count=2)
            if is_sharded:
                usp.hf.parallelize(model)
            batch["pixel_values"].requires_grad_()
            model(**batch).loss.backward()
            results.append(gradients(model, average=is_sharded) | {"pixels": batch["pixel_values"].grad})
        assert relative_error(*results) < 1e-4
        torch.testing.assert_close(results[0]["pixels"], results[1]["pixels"])


def test_pixels_get_their_whole_gradient_and_a_scripts_code_in_the_tower_all_frames():
    vision_model("llava")
    run_ranks(3, _trained_pixels_and_own_code)


def _refusals():
    model = vision_model("qwen3_vl")
    batch = with_media(model, "image")
    usp.hf.parallelize(model)
    embeds = torch.zeros(*batch["input_ids"].shape, WIDTH)
    cut = {key: x[:, :6] if x.shape[:2] == embeds.shape[:2] else x for key, x in batch.items()}
    cases = {
        "do not truncate": cut | {"position_ids": torch.arange(6)[None]},
        "not inputs_embeds": batch | {"input_ids": None, "inputs_embeds": embeds},
        "compared with one process on input_features": batch | {"input_features": embeds},
        "hold different batches": batch | {"pixel_values": batch["pixel_values"] + dist.get_rank()},
    }
    output = model(**batch)
    if hasattr(output, "image_outputs"):
        with pytest.raises(AttributeError, match="get_image_features for it"):
            output.image_outputs.pooler_output.sum()
    assert len(model.get_image_features(batch["pixel_values"], batch["image_grid_thw"]).pooler_output) == 3
    for reason, changed in cases.items():
        with pytest.raises(ValueError, match=reason):
            model(**changed)


def test_what_cannot_be_matched_with_its_tokens_is_refused():
    vision_model("qwen3_vl")
    run_ranks(2, _refusals)


@dataclass
class VisionJob(hf_loops.Job):
    kinds: tuple = ("image",)  # of the batches, which the groups take in turn
    frozen: bool = False

    def model(self):
        model = vision_model(self.family)
        present = {type(module).__name__ for module in model.modules()}  # Accelerate 1.15 fails on any other name
        model._no_split_modules = [name for name in model._no_split_modules if name in present]
        if self.frozen:
            tower_of(model).requires_grad_(False)
        self.batches = [self.batch(model, kind) for kind in self.kinds]
        return model

    def batch(self, model, kind):
        if kind == "text":
            return padded(documents([17, 5]))
        return images_and_video(model) if kind == "both" else with_media(model, kind, count=1 + 2 * (kind == "video"))

    def rows(self):
        return list(range(8 * self.dp))

    def collate(self, rows):
        return dict(self.batches[rows[0] // 2 % len(self.kinds)])


MIXED = ("image", "text", "text", "text", "video", "image", "text", "both")


@pytest.mark.parametrize(
    "job",
    [
        VisionJob("fsdp", dp=2, family="qwen3_vl", kinds=MIXED),
        VisionJob("zero3", dp=2, family="qwen3_vl", kinds=MIXED),
        *(
            pytest.param(job, marks=slow)
            for job in [
                VisionJob("ddp", dp=2, family="qwen2_5_vl", kinds=("image", "video")),
                VisionJob("zero2", family="qwen3_vl"),
                VisionJob("fsdp", dp=2, family="qwen3_vl", kinds=MIXED, frozen=True),
                VisionJob("fsdp", dp=2, family="qwen3_vl", kinds=MIXED, settings={"reduce_memory": True}),
                *(
                    VisionJob(wrapper, dp=2, family=family, kinds=("image", "text", "text", "image"))
                    for wrapper in ("fsdp", "zero3")
                    for family in installed([*NAMED, "idefics3"])
                ),
            ]
        ),
    ],
    ids=lambda job: (
        f"{job.wrapper}-{job.family}-{len(job.kinds)}{'-frozen' * job.frozen}{'-tiled' * len(job.settings)}"
    ),
)
def test_a_group_or_rank_with_no_image_keeps_step(job):
    hf_loops.check(job)


@slow
@pytest.mark.skipif(version("transformers").startswith("5.17."), reason="with_media cannot call its Llama 4's tower")
def test_a_tower_outside_the_backbone_raises_where_it_would_wait():
    hf_loops.check(VisionJob("fsdp", dp=2, family="llama4"))
    with pytest.raises(AssertionError, match="only some groups have images"):
        run_ranks(4, hf_loops.train, VisionJob("fsdp", dp=2, family="llama4", kinds=("image", "text")), init=False)


def processor():
    words = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(VOCAB)}, unk_token="<1>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<2>")
    tokenizer.add_tokens(["<100>"], special_tokens=True)
    images = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    return LlavaProcessor(images, tokenizer, 4, "default", image_token="<100>", num_additional_image_tokens=1)


def illustrated():
    rng, rows = np.random.default_rng(0), []
    for index, tokens in enumerate(hf_trainers.ROWS):
        text, count = [f" <{token}>" for token in tokens], 1 + index % 3
        images = [Image.fromarray(rng.integers(0, 255, (16, 16, 3), dtype=np.uint8)) for _ in range(count)]
        answers = {"chosen": "".join(text[2:]), "rejected": "".join(text[:1:-1]) + " <7>"}
        rows.append({"images": images, "prompt": "".join(text[:2]) + " <100>" * count, **answers})
    return Dataset.from_list(rows)


@dataclass
class VisionScript(hf_trainers.Script):
    def build(self):
        model, dataset = vision_model("llava"), illustrated()
        model.config.text_config.use_cache = False
        if self.kind == "dpo":
            data = {"train_dataset": dataset, "eval_dataset": dataset.select(range(4)), "processing_class": processor()}
            return DPOTrainer(model, copy.deepcopy(model), DPOConfig(**self.options(), max_length=None), **data)
        dataset = dataset.remove_columns("rejected").rename_column("chosen", "completion")
        data = {"train_dataset": dataset, "eval_dataset": dataset.select(range(4)), "processing_class": processor()}
        return SFTTrainer(model, SFTConfig(**self.options(), max_length=None), **data)


@pytest.mark.parametrize(
    "script",
    [
        VisionScript("sft", "fsdp", dp=2),
        pytest.param(VisionScript("sft"), marks=slow),
        pytest.param(VisionScript("sft", "zero3", dp=2), marks=slow),
        pytest.param(VisionScript("dpo", rounding=1e-5), marks=slow),
        pytest.param(VisionScript("dpo", "fsdp", dp=2, rounding=1e-5), marks=slow),
    ],
    ids=lambda script: f"{script.kind}-{script.wrapper}",
)
def test_trainers(script, monkeypatch):
    monkeypatch.setenv(*LAYERS_OF_LLAVA)
    hf_trainers.check(script)


TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{{ '<100>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
)


def prompts_with_images():
    rows = illustrated().map(lambda row: {"prompt": [{"role": "user", "content": row["chosen"]}]})
    rows, talking = rows.remove_columns(["chosen", "rejected"]), processor()
    talking.chat_template = talking.tokenizer.chat_template = TEMPLATE
    return {"train_dataset": rows, "eval_dataset": rows.select(range(2)), "processing_class": talking}


class VisionRun(hf_post_training.Run):
    def model(self):
        return vision_model("llava")


@slow
@pytest.mark.parametrize(("kind", "wrapper", "dp"), [("GRPO", "ddp", 1), ("GRPO", "fsdp", 2), ("RLOO", "zero3", 1)])
def test_online_trainers(kind, wrapper, dp, monkeypatch):
    monkeypatch.setenv(*LAYERS_OF_LLAVA)
    arguments = {"beta": 0.0, "generation_kwargs": {"sequence_bias": [[[2], 2.5]], "suppress_tokens": [100]}}
    arguments["learning_rate"] = 0.5  # or a norm weight's last bit is more than 1e-4 of its update
    run = VisionRun(kind, wrapper, dp=dp, arguments=arguments, keywords=prompts_with_images)
    hf_post_training.check(run, all_sharded=False)  # which would count the tower's position embeddings as tokens


def _predictions(sp):
    trainer = VisionScript("sft", sp=sp, arguments={"loss_type": "nll"}).build()
    return trainer.predict(trainer.eval_dataset)


@slow
def test_predictions_have_the_logits_of_one_process():
    actual, expected = (run_ranks(sp, _predictions, sp, init=False)[0] for sp in (2, 1))
    has_label = expected.label_ids[:, 1:] != -100
    logits = (tree_leaves(output.predictions)[0][:, :-1][has_label] for output in (actual, expected))
    np.testing.assert_allclose(*logits, atol=1e-4)


def _on_a_device(family, device):
    torch.backends.cudnn.allow_tf32 = False
    model = vision_model(family)
    batches = [images_and_video(model), with_media(model, "image", count=1)]
    assert compare_with_stock(model) < 1e-5
    reference = copy.deepcopy(model).to(device)
    reference.config.get_text_config()._attn_implementation = "eager"
    batches = [{key: x.to(device) for key, x in batch.items()} for batch in batches]
    compare(model.to(device), *batches, reference=reference, ring_degree=2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", installed(["qwen3_vl", "gemma4"]))
def test_over_nccl(family):
    run_ranks(2, _on_a_device, family, "cuda", backend="nccl")
