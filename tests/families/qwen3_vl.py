"""A tiny dense Qwen3-VL."""

import transformers as hf

from tests.support.subject import GQA_DECODER, SCALES, Subject
from tests.support.tokenizing import byte_tokenizer, chat_template, token_ids, wrap

NAMED = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
TEMPLATE = chat_template(
    "", "<|im_start|>{{ m.role }}\n", "<|im_end|>\n", "<|im_start|>assistant\n", image=IMAGE, video=VIDEO
)
PUBLISHED_TEXT = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_theta": 5000000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
}
PUBLISHED_VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}


class Qwen3VL(Subject):
    cases = (*Subject.cases, "video", "image and video")

    def config(self, text, **rest):
        return hf.Qwen3VLConfig(text_config=text, **rest)

    def parts(self, folder):
        core = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *NAMED.values()])
        tokenizer = wrap(core, "<|endoftext|>", "<|im_end|>", "<|endoftext|>", add_bos=False, **NAMED)
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
        vision = {"hidden_size": 32, "intermediate_size": 64, "depth": 3, "num_heads": 4, "out_hidden_size": 64}
        config = self.config(
            # As in most published sizes, the heads together are not as wide as the model.
            GQA_DECODER | token_ids(tokenizer) | {"head_dim": 24, "rope_parameters": rope},
            vision_config=vision | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
            **token_ids(tokenizer, *(name.removesuffix("_token") for name in NAMED)),
        )
        pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        return config, hf.Qwen3VLProcessor(
            hf.Qwen2VLImageProcessor(size={"shortest_edge": 4 * 32 * 32, "longest_edge": 16 * 32 * 32}, **pixels),
            tokenizer,
            hf.Qwen3VLVideoProcessor(
                size={"shortest_edge": 4 * 32 * 32, "longest_edge": 32 * 32 * 32}, max_frames=6, **pixels
            ),
            chat_template=TEMPLATE,
        )

    def scales(self):
        # Queries are normalised, so it is their gains that keep attention sharp.
        return {"*q_norm.weight": (2.5, 0.5), "*patch_embed.proj.weight": (0.0, 0.04)} | SCALES

    def reference(self, *arguments, **named):
        reference = super().reference(*arguments, **named)
        if "get_text_with_replacements" not in vars(hf.Qwen3VLProcessor):
            # transformers 5.17 keeps the template's fence around a video, which later versions drop.
            reference.processor.chat_template = TEMPLATE.replace(VIDEO, NAMED["video_token"])
        return reference

    def published_config(self):
        """Qwen3-VL-8B-Instruct."""
        sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
        return {
            "model_type": "qwen3_vl",
            "tie_word_embeddings": False,
            "text_config": PUBLISHED_TEXT | sizes,
            "vision_config": PUBLISHED_VISION | {"model_type": "qwen3_vl", "out_hidden_size": 4096},
        }

    def enlarge(self, config):
        super().enlarge(config)
        config.text_config.rope_parameters["mrope_section"] = [12, 10, 10]
        config.vision_config.out_hidden_size = config.text_config.hidden_size


SUBJECT = Qwen3VL()
