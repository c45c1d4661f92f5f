"""As google/gemma-3-4b-it: the older weight prefixes, a tied head, and nested configs without their defaults."""

from tests.tiny import words
from tests.tiny.weights import PLAIN_COLOURS, TEXT, TOWER, Weights, write_json

TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content[0].text ~ '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}{{ '\\n' }}{{ system if loop.first }}"
    "{% for part in turn.content %}{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
MARKERS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
GEMMA = {key: TEXT[key] for key in ("hidden_size", "intermediate_size", "vocab_size")} | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,  # the sixth is global
    "head_dim": 16,
    "query_pre_attn_scalar": 36,
    "sliding_window": 12,  # shorter than a picture
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "rms_norm_eps": 0.01,  # large enough to show in the logits
}
VIEW_TOKENS = 16


def write(folder):
    ids, spoken = words.llama_pieces(
        folder,
        ["<pad>", "<start_of_turn>", "<end_of_turn>", *MARKERS.values()],
        pad_token="<pad>",
        extra_special_tokens=MARKERS,
    )
    vision = TOWER | {"model_type": "siglip_vision_model", "image_size": 56, "patch_size": 7, "vision_use_head": False}
    ends = {"eos_token_id": [ids["</s>"], ids["<end_of_turn>"]]}
    write_json(
        folder,
        config={
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            **{f"{name}_index": ids[token] for name, token in MARKERS.items()},
            **ends,
            "mm_tokens_per_image": VIEW_TOKENS,
            "text_config": GEMMA,
            "vision_config": vision,
            "torch_dtype": "bfloat16",
        },
        generation_config={"bos_token_id": ids["<s>"], "pad_token_id": ids["<pad>"], **ends},
        preprocessor_config={
            "image_processor_type": "Gemma3ImageProcessor",
            "processor_class": "Gemma3Processor",
            "size": {"height": 56, "width": 56},
            "resample": 2,
            "do_pan_and_scan": None,
            **PLAIN_COLOURS,
        },
        processor_config={"processor_class": "Gemma3Processor", "image_seq_length": VIEW_TOKENS},
        chat_template={"chat_template": TEMPLATE},
    )
    weights, body = Weights(), "language_model.model"
    weights.llama(body, None, GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4}, spoken, qk_norm=True)
    for index in range(GEMMA["num_hidden_layers"]):
        for name in ("pre", "post"):
            weights.norm(f"{body}.layers.{index}.{name}_feedforward_layernorm", 64, bias=False)
    weights.norm("multi_modal_projector.mm_soft_emb_norm", 32, bias=False)
    for name in weights:
        if name.endswith("norm.weight"):
            weights[name] -= 1
    weights.noise("multi_modal_projector.mm_input_projection_weight", 32, 64, scale=0.4)
    weights.clip("vision_tower.vision_model", vision, class_token=False)
    weights.save(folder, shards=2)
