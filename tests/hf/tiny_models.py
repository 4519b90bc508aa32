"""A tiny random model of any type in the installed Transformers, made by shrinking its default config."""

import copy
import inspect
import re

import torch
import transformers
from hf_models import padded
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM
from transformers.models.auto import modeling_auto

from usp.hf.models.batch import PIXELS

VOCAB, WIDTH, HEADS, DIM = 128, 64, 4, 16
KINDS = {
    "causal": (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    "encoder": (AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
DEPTH = "num_hidden_layers|num_layers|n_layers?|depth|(de|en)coder_layers|num_(de|en)coder_layers|layers"
# Positive integer settings, by the first pattern that matches their name.
SIZES = {
    r".*vocab_size.*|unpadded_vocab_size|num_embeddings": VOCAB,
    r".*shared_experts?": 1,
    r"(n|num|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|top_?k|num_selected_experts": 2,
    r"n_group|topk_group|num_expert_groups?|first_k_dense_replace|num_dense_layers": 1,
    r"num_(key_value|kv)_heads|.*num_(global_)?key_value_heads|n_kv_heads|kv_n_heads|linear_num_key_heads": 2,
    r".*(num|n)_.*heads?|.*attention_heads|heads": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim": DIM // 2,
    r".*head_dim|head_size|kv_channels|d_kv|d_head|dim_head": DIM,
    r".*lora_rank|hidden_size_per_layer_input|laurel_rank": 16,
    r".*intermediate.*|.*ffn.*|n_inner|d_ff|dff|d_inner|mlp_dim|dim_ff|hidden_dim|feed_forward_size": 32,
    r".*hidden_size|d_model|n_embd|.*embed(ding)?_(dim|size)|emb_dim|dim|.*(proj|projection|output|feature)_dim": WIDTH,
    r"sliding_window(_size)?|attention_chunk_size|floor_scale": 6,
    r"local_attention": 8,
    r"(mamba_)?chunk_size": 16,
    r"(max_position_embeddings|n_positions|max_seq_len|original_max_position_embeddings)": 256,
    r"image_size": 16,
    r"(spatial_)?patch_size": 4,
    r"num_position_embeddings|num_patches": 16,
}
NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
PER_LAYER = ("head_dim", "sliding_window")
MEDIA_TOKENS = {"image": 100, "video": 101, "audio": 102}
# What shrinking by name does not get right, as `{"sub_config.setting": value}`.
MROPE = {"text_config.rope_parameters.mrope_section": [2, 3, 3]}
FULL_MROPE = {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
MAMBA = {"mamba_d_head": 32, "mamba_d_state": 4}
NO_SHARED_KV = {"num_kv_shared_layers": 0}
GEMMA4 = {"num_kv_shared_layers": 2, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"per_layer_config": {"1": {"head_dim": 32}, "3": {"head_dim": 32}}}
ASSISTANT = {"hidden_size": WIDTH, "intermediate_size": 32, "vocab_size": VOCAB, "num_hidden_layers": 2}
ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": MEDIA_TOKENS["image"], "<|extra_200|>": 120, "IMGIMGBZ": 121}}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": DIM}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
CHANGES = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "paddleocr_vl", "glm4v", "glm46v", "glm_ocr", "glmga"], MROPE),
    "glm4v_moe": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "mamba2": {"head_dim": 32, "n_groups": 2},
    "nemotron_h": {"n_groups": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "num_hidden_layers": 2, "hybrid_layer_ids": [1]}
    | {"mamba_headdim": 32, "attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * DIM},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
    "dory": {f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")}
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "cohere_compass_text": {"rope_parameters": FULL_MROPE},
    "cohere_compass": {"text_config.rope_parameters": FULL_MROPE},
    "ernie4_5_vl_moe": {
        "text_config.rope_parameters.mrope_section": [3, 3, 2],
        "text_config.moe_intermediate_size": [16, 8],
    },
    "hunyuan_vl": {"text_config.rope_parameters.mrope_section": [2, 2, 2, 2]},
    **{
        name: {"adapter_config.vision_feature_layer": [1, 0], "text_config.additional_vocab_size": 8}
        for name in ("molmo2", "molmo3")
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": 120} | MROPE,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 120},
    "janus": {"vq_config.base_channels": 32, "vq_config.latent_channels": 32},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]},
    "nemotron_h_omni": {"text_config.n_groups": 2},
    "mobilebert": {"intra_bottleneck_size": WIDTH},
    "zaya": {"num_experts_per_tok": 1},
    "gemma3n_text": NO_SHARED_KV,
    "gemma4_text": GEMMA4,
    "gemma4": {f"text_config.{name}": value for name, value in GEMMA4.items()}
    | {"text_config.use_bidirectional_attention": "vision", "vision_config.pooling_kernel_size": 2},
    **{name: {"image_grid_pinpoints": [[16, 32]]} for name in ("llava_next", "llava_next_video", "llava_onevision")},
    **{name: {"mm_tokens_per_image": 4} for name in ("gemma3", "shieldgemma2")},
    "gemma4_unified": {
        "vision_config.pooling_kernel_size": 1,
        "text_config.sliding_window": 48,
        "vision_config.output_proj_dims": WIDTH,
        "text_config.use_bidirectional_attention": "vision",
    },
    "llama4": {"vision_config.intermediate_size": 4 * WIDTH}
    | {f"vision_config.{name}_dim": WIDTH for name in ("projector_input", "projector_output", "vision_output")},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "xmod": {"default_language": "en_XX"},
    "esm": {"vocab_size": VOCAB, "pad_token_id": 0, "mask_token_id": 1},
    "step3p7": {"text_config.sliding_window": 6},
    "mistral4": {"head_dim": DIM},
    "apertus1p5": {"audio_config.codebook_dim": WIDTH, "audio_config.decoder_attention_num_groups": 4}
    | {"vision_config.base_channels": 32, "vision_config.codebook_size": 4, "audio_config.codebook_size": 4}
    | {"image_token_offset": 120, "audio_token_offset": 124},
    "blt": {"encoder_hash_byte_group_vocab": VOCAB}
    | {f"{part}_config.hidden_size_global": WIDTH for part in ("encoder", "decoder")},
    "blip-2": {"image_token_index": MEDIA_TOKENS["image"], "num_query_tokens": 3},
    "instructblip": {"image_token_index": MEDIA_TOKENS["image"], "num_query_tokens": 3},
    "instructblipvideo": {"video_token_index": MEDIA_TOKENS["image"], "num_query_tokens": 3},
    **{name: VOCABULARY_MAP | {"vq_config.base_channels": 32} for name in ("chameleon", "emu3")},
    "diffusion_gemma": {f"text_config.{name}": 4 for name in ("num_experts", "top_k_experts", "moe_intermediate_size")},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {f"text_config.{name}": value for name, value in INDEXER.items()},
}


def shrink(settings, ids):
    depth_name = next((name for name in settings if re.fullmatch(DEPTH, name) and type(settings[name]) is int), None)
    layers = settings.get(depth_name, 0)
    per_layer = [x for x in settings.values() if isinstance(x, list) and len(x) == layers > 3]
    kinds = [str(each) for each in zip(*per_layer, strict=True)]
    depth = min(6, max([2, *(kinds.index(kind) + 1 for kind in kinds if kinds.count(kind) > 1 or len(set(kinds)) < 4)]))
    is_multi_head = settings.get("num_key_value_heads") == settings.get("num_attention_heads")
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            settings[name] = {
                layer: {key: 2 * DIM if key == "head_dim" else x and 9 for key, x in own.items() if key in PER_LAYER}
                for layer, own in value.items()
                if int(layer) < depth
            }
        elif isinstance(value, dict) and all(isinstance(key, str) for key in value):
            shrink(value, ids)
        elif any(value is each for each in per_layer):
            settings[name] = value[:depth]
        elif re.fullmatch(DEPTH, name) and type(value) is int:
            settings[name] = min(value, depth)
        elif re.search("dropout|pdrop|drop_path|layerdrop|jitter", name) and isinstance(value, float):
            settings[name] = 0.0
        elif re.search("token_(id|index)$|^(pad|bos|eos)_index$", name) and value is not None:
            medium = MEDIA_TOKENS.get(name.partition("_token")[0])
            if medium or (max(value) if isinstance(value, list) else value) >= 3:
                usual = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3])
                settings[name] = medium or (ids.setdefault(name, 103 + len(ids)) if usual is None else usual)
        elif name in ("image_size", "patch_size") and isinstance(value, list | tuple):
            settings[name] = [16 if name == "image_size" else 4] * len(value)
        elif name == "mrope_section" and value:
            settings[name] = _sections(len(value), settings.get("partial_rotary_factor", 1))
        elif (type(value) is int and value > 0) or (value is None and name in NEEDED):
            settings[name] = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    if is_multi_head and "num_key_value_heads" in settings:
        settings["num_key_value_heads"] = HEADS
    if "qk_rope_head_dim" in settings:
        settings.update(num_key_value_heads=HEADS, **{"head_dim": DIM // 2} if "head_dim" in settings else {})
    return settings


def _sections(count, factor):
    frequencies = int(DIM * factor) // 2
    return [frequencies // count] * (count - 1) + [frequencies - frequencies // count * (count - 1)]


def tiny_config(kind, model_type):
    cls = CONFIG_MAPPING[model_type]
    if model_type.startswith("musicgen"):  # whose causal model is the decoder alone
        cls = cls.sub_configs["decoder"]
    towers = {"vision_config": {}} if model_type.startswith("gemma4") and "vision_config" in cls.sub_configs else {}
    if model_type.endswith("_assistant"):  # whose default text model is not a valid one
        return cls(text_config=dict(ASSISTANT))
    settings = shrink(cls(**towers).to_dict(), {})
    if kind == "causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    for path, value in copy.deepcopy(CHANGES.get(model_type, {})).items():
        *parents, name = path.split(".")
        place = settings
        for parent in parents:
            place = place[parent]
        place[name] = value
    settings.pop("model_type", None)
    return cls(**settings)


def tiny_model(kind, model_type):
    """With weights at which every path matters: a gate that starts at zero would hide what is behind it."""
    config, (auto, names) = tiny_config(kind, model_type), KINDS[kind]
    is_mapped = type(config) in auto._model_mapping
    build = auto.from_config if is_mapped else getattr(transformers, names[model_type])._from_config
    with torch.device("meta"):
        size = sum(weight.numel() for weight in build(copy.deepcopy(config)).parameters())
    if size > 3e7:
        raise MemoryError(f"it still has {size:,} weights")
    torch.manual_seed(0)
    model = build(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, so that states carry over from rank to rank
            weight.data.uniform_(-4, -1)
        elif weight.ndim > 1:
            weight.data.normal_(std=0.12)
        elif not weight.any():
            weight.data.normal_(std=0.2)
    return model.train()


def required_inputs(model, batch):
    """For the types that do not run without an image, whose tokens then follow a row's first."""
    parameters, ids = inspect.signature(model.forward).parameters, batch["input_ids"].clone()
    if "pixel_values" not in parameters or parameters["pixel_values"].default is None:
        return {}
    columns = batch["attention_mask"].cumsum(1)
    ids[(columns > 1) & (columns <= 4)] = MEDIA_TOKENS["image"]
    frames = [1] * ("video" in model.config.model_type)
    pixels = torch.randn(len(ids), *frames, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    prompt = {"qformer_input_ids": ids[:, :2] % 90} if "qformer_input_ids" in parameters else {}
    return {"input_ids": ids, "pixel_values": pixels, **prompt}


def _media(config, vision, encoder, medium, count):
    """Ways to give an encoder `count` images or videos, of which one may fit it."""
    names, pixels = inspect.signature(encoder).parameters, PIXELS[medium]
    size, patch = 16, 4  # as in SIZES
    if f"{medium}_grid_thw" in names:
        grid = torch.tensor([[1 if medium == "image" else 3 + i, 4, 2 + 2 * (i % 2)] for i in range(count)])
        patches, depth = int(grid.prod(1).sum()), getattr(vision, "temporal_patch_size", 1)
        for shape in ([3 * depth * patch**2], [3 * patch**2], [3, patch, patch]):
            yield {pixels: torch.randn(patches, *shape), f"{medium}_grid_thw": grid}
    elif f"{medium}_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4))
        shapes = [(count,)] if medium == "image" else [(3 * count,), (count, 3)]
        for shape in shapes:
            found = {
                pixels: torch.rand(*shape, 16, 3 * patch**2),
                f"{medium}_position_ids": places.repeat(*shape, 1, 1),
            }
            yield found | ({"num_frames_per_video": torch.full((count,), 3)} if "num_frames_per_video" in names else {})
    elif medium == "video":
        yield {pixels: torch.randn(count, 3, 3, size, size)}
    else:
        sizes = {"image_sizes": torch.tensor([[size, size]] * count)} if "image_sizes" in names else {}
        if hasattr(config, "image_grid_pinpoints"):
            several = {"batch_num_images": torch.tensor([count - 1, 1])} if "batch_num_images" in names else {}
            yield {pixels: torch.randn(count, 3, 3, size, size), **sizes, **(several if count > 1 else {})}
        yield {pixels: torch.randn(count, 3, size, size), **sizes}
        yield {pixels: torch.randn(count, 3, size, size)}
        yield {pixels: torch.randn(count, 1, 3, size, size)}


def with_media(model, medium, count=3):
    """Two padded rows: the first with all the images or videos but one, and the second with the last.

    If that leaves the first with none, it is as long as the second, so that one of two ranks has no image.
    """
    config, inner = model.config, next(m for m in (model.base_model, model) if hasattr(m, f"get_{medium}_features"))
    encoder, token = getattr(inner, f"get_{medium}_features"), getattr(config, f"{medium}_token_id")
    torch.manual_seed(1)
    errors = []
    for media in _media(config, getattr(config, "vision_config", None), encoder, medium, count):
        try:
            first, *others = media.items()
            with torch.no_grad():
                features = encoder(first[1], **dict(others), return_dict=True).pooler_output
            break
        except Exception as error:
            errors.append(error)
    else:
        raise errors[0]
    sizes = [x.numel() // x.shape[-1] for x in features]
    sizes = sizes if len(sizes) == count else [sum(sizes) // count] * count
    runs = [[size] for size in sizes]
    has_timestamps = hasattr(inner, "get_rope_index") and "[:, 0] = 1" in inspect.getsource(inner.get_rope_index)
    if medium == "video" and has_timestamps:  # which part a video's frames
        runs = [[size // t] * t for size, (t, _, _) in zip(sizes, media["video_grid_thw"].tolist(), strict=True)]
    texts = [[each for run in item for each in [*[token] * run, *torch.randint(3, 90, (2,)).tolist()]] for item in runs]
    start = torch.randint(3, 90, (5,)).tolist()
    first, second = start + [each for text in texts[:-1] for each in text], start + texts[-1] + start
    batch = padded([first if count > 1 else torch.randint(3, 90, (len(second),)).tolist(), second])
    is_media, accepted = batch["input_ids"] == token, inspect.signature(model.forward).parameters
    batch["labels"] = batch["labels"].masked_fill(is_media, -100)
    if "mm_token_type_ids" in accepted:
        batch["mm_token_type_ids"] = is_media.int() * (1 if medium == "image" else 2)
    elif "token_type_ids" in accepted:
        batch["token_type_ids"] = is_media.long()
    return batch | media
