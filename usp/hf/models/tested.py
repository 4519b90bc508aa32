"""The values of `config.model_type` that match one process. tests/hf/sweep.py writes this file."""

_TEXT = """
afmoe albert apertus apertus1p5 apertus1p5_text arcee aria aria_text axk1 aya_vision bailing_hybrid bamba beam bert
bert-generation biogpt bitnet blip-2 camembert chameleon codegen cohere cohere2 cohere2_moe cohere2_vision
cohere_compass cohere_compass_text cosmos3_edge cosmos3_omni ctrl cwm data2vec-text dbrx deepseek_ocr2 deepseek_v2
deepseek_v3 deepseek_vl deepseek_vl_hybrid diffllama distilbert dory dots1 electra emu3 ergo ernie ernie4_5 ernie4_5_moe
ernie4_5_vl_moe esmc eurobert evolla exaone exaone4 exaone4_5 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2
gemma3 gemma3_text gemma3n_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm46v glm4_moe
glm4_moe_lite glm4v glm4v_moe glm_ocr glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
granite4_vision granite_docling granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared gte helium
hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hyperclovax hyperclovax_vision_v2 idefics2 idefics3
instructblip instructblipvideo internlm3 internvl iquestcoder jais2 janus jetmoe jina_embeddings_v3 kimi_k25 kimi_linear
kolibri1 laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llama4 llama4_text llava llava_next
llava_next_video llava_onevision llava_onevision1_5 longcat_flash mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe
minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3 mistral mistral3
mistral4 mixtral mllama modernbert modernbert-decoder modernvbert moshi moss_transcribe_diarize muse_glimmer muse_spark
nanochat nemotron_h nemotron_h_omni neomme nomic_bert olmo olmo2 olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 paddleocr_vl
param2moe persimmon phi phi3 phimoe pp_chart2table qianfan_ocr qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl
qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl
qwen3_vl_moe qwen4 qwen4_moe qwen4_moe_text qwen4_text roberta roberta-prelayernorm roc_bert sarvam_mla sarvam_moe
seed_oss shieldgemma2 smollm3 smolvlm solar_open starcoder2 step3p7 ultrabert ultravbert vaultgemma video_llama_3
video_llava vipllava whisper xlm-roberta xlm-roberta-xl xmod youtu zamba2
"""
_IMAGE = """
apertus1p5 aria aya_vision blip-2 cohere2_vision cohere_compass cosmos3_edge cosmos3_omni deepseek_vl ernie4_5_vl_moe
exaone4_5 gemma3 gemma4 gemma4_unified glm46v glm4v glm4v_moe glm_ocr glmga got_ocr2 hunyuan_vl hyperclovax_vision_v2
idefics2 idefics3 internvl janus kimi_k25 lfm3_vl lighton_ocr llama4 llava llava_next llava_next_video llava_onevision
llava_onevision1_5 minimax_m3_vl mistral3 ovis2 paddleocr_vl pp_chart2table qianfan_ocr qwen2_5_omni_thinker qwen2_5_vl
qwen2_vl qwen3_5 qwen3_5_moe qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_moe smolvlm step3p7 video_llava
vipllava
"""
_VIDEO = """
cohere_compass cosmos3_edge cosmos3_omni exaone4_5 gemma4 gemma4_unified hyperclovax_vision_v2 lfm3_vl llava_next_video
llava_onevision llava_onevision1_5 minimax_m3_vl qwen2_5_omni_thinker qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe
qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_moe video_llava
"""
_REDUCE_MEMORY = """
apertus apertus1p5 apertus1p5_text arcee aria aria_text axk1 bailing_hybrid bamba biogpt bitnet blip-2 codegen cohere
cohere2 cohere2_moe cohere2_vision cohere_compass cohere_compass_text cosmos3_edge cosmos3_omni cwm dbrx deepseek_ocr2
deepseek_v2 deepseek_v3 deepseek_vl deepseek_vl_hybrid dots1 emu3 ergo ernie4_5 ernie4_5_moe evolla exaone exaone4
exaone4_5 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma4_unified gemma4_unified_text
glm glm4 glm46v glm4_moe glm4_moe_lite glm4v glm_ocr glmga got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neox gpt_oss gptj
granite granite4_vision granitemoe granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl
hy_v3 hyperclovax hyperclovax_vision_v2 idefics2 idefics3 instructblip instructblipvideo internlm3 internvl iquestcoder
jais2 janus jetmoe kimi_k25 kimi_linear kolibri1 laguna lara_mini lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama
llama4 llama4_text llava llava_next llava_next_video llava_onevision llava_onevision1_5 mamba2 mellum mimo_v2_flash
minicpm5_moe minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m2 minimax_m3_vl minimax_m3_vl_text ministral ministral3
mistral mistral3 mistral4 mixtral mllama modernbert-decoder moshi moss_transcribe_diarize nanochat nemotron_h olmo olmo2
olmo3 olmo_hybrid olmoe opt ovis2 ovis2_5 paddleocr_vl param2moe persimmon phi phi3 phimoe pp_chart2table qianfan_ocr
qwen2 qwen2_5_omni_thinker qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4 qwen4_moe qwen4_moe_text qwen4_text sarvam_mla
sarvam_moe seed_oss shieldgemma2 smollm3 smolvlm solar_open starcoder2 step3p7 vaultgemma video_llama_3 video_llava
vipllava youtu zamba2
"""

TEXT, REDUCE_MEMORY = frozenset(_TEXT.split()), frozenset(_REDUCE_MEMORY.split())
MEDIA = {"image": frozenset(_IMAGE.split()), "video": frozenset(_VIDEO.split())}
