"""A tiny ERNIE 4.5 VL."""

import transformers as hf
from PIL import ImageFont

from tests.support.subject import GQA_DECODER, SCALES, Subject
from tests.support.tokenizing import chat_template, piece_tokenizer, token_ids, wrap

NAMED = {
    f"{kind}{role}_token": f"<|{kind.upper()}_{word}|>"
    for kind in ("image", "video")
    for role, word in (("_start", "START"), ("", "PLACEHOLDER"), ("_end", "END"))
}


def template(image, video):
    return chat_template(
        "<|begin_of_sentence|>",
        "{{ m.role | capitalize }}: ",
        "\n",
        "Assistant: ",
        image=f"Picture:<|IMAGE_START|>{image}<|IMAGE_END|>",
        video=f"Video:<|VIDEO_START|>{video}<|VIDEO_END|>",
    )


class Ernie(Subject):
    cases = (*Subject.cases, "video", "image and video")

    def parts(self, folder):
        core = piece_tokenizer(["<pad>", "<|begin_of_sentence|>", "</s>", *NAMED.values()], prefix=False)
        tokenizer = wrap(core, "<|begin_of_sentence|>", "</s>", "<pad>", add_bos=False, **NAMED)
        experts = {"moe_num_experts": 8, "moe_k": 2, "moe_num_shared_experts": 2, "moe_intermediate_size": [32, 16]}
        # A low base keeps the slowest frequencies, which carry time, visible in a short clip.
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
        config = hf.Ernie4_5_VLMoeConfig(
            text_config=GQA_DECODER | token_ids(tokenizer) | experts | {"rope_parameters": rope},
            vision_config={"hidden_size": 32, "intermediate_size": 128, "depth": 2, "num_heads": 4},
            **token_ids(tokenizer, *(name.removesuffix("_token") for name in NAMED)),
        )
        font = folder / "timestamps.ttf"
        font.write_bytes(ImageFont.load_default(10).font_bytes)
        size = {"shortest_edge": 4 * 28 * 28, "longest_edge": 16 * 28 * 28}
        return config, hf.Ernie4_5_VLMoeProcessor(
            hf.Ernie4_5_VLMoeImageProcessor(size=size),
            tokenizer,
            # Three pairs at most: transformers 5.17 misplaces the text after a video that is longer than it is wide.
            hf.Ernie4_5_VLMoeVideoProcessor(size=size, min_frames=2, max_frames=5, font=str(font)),
            chat_template=template(NAMED["image_token"], NAMED["video_token"]),
        )

    def scales(self):
        # Mixed signs in the last norm stop a tied head from echoing its input token.
        return {"*language_model.norm.weight": (0.0, 0.3), "*e_score_correction_bias": (0.0, 0.05)} | SCALES

    def publish(self, tensors):
        renamed = {name.replace("model.vision_model.", "vision_model."): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in renamed.items() if name != "lm_head.weight"}

    def published_config(self):
        """ERNIE-4.5-VL-28B-A3B, in Baidu's flat format."""
        return {
            "model_type": "ernie4_5_moe_vl",
            "vocab_size": 103424,
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "num_hidden_layers": 28,
            "num_attention_heads": 20,
            "num_key_value_heads": 4,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000,
            "rope_scaling": {"type": "default", "mrope_section": [22, 22, 20]},
            "tie_word_embeddings": True,
            "use_bias": False,
            "moe_num_experts": [64, 64],
            "moe_intermediate_size": [1536, 512],
            "moe_k": 6,
            "moe_num_shared_experts": 2,
            "moe_layer_start_index": [1, 1],
            "moe_layer_end_index": [29, 28],
            "moe_layer_interval": 1,
            "im_patch_id": 100295,
            "spatial_conv_size": 2,
            "temporal_conv_size": 2,
            "vision_config": {"depth": 32, "hidden_size": 1280, "mlp_ratio": 4, "num_heads": 16, "patch_size": 14},
        }

    def published_native_config(self):
        """transformers cannot read the flat config, but its defaults are that checkpoint's sizes."""
        return hf.Ernie4_5_VLMoeConfig()

    def enlarge(self, config):
        text = config.text_config
        text.update({"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12})
        text.update({"num_key_value_heads": 4, "num_hidden_layers": 8, "mlp_layer_types": ["dense"] + ["sparse"] * 7})
        text.moe_intermediate_size = [192, 64]
        text.rope_parameters["mrope_section"] = [11, 11, 10]


SUBJECT = Ernie()
