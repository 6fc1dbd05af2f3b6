"""A tiny Qwen3-VL with experts."""

import transformers as hf

from tests.families.qwen3_vl import PUBLISHED_TEXT, PUBLISHED_VISION, Qwen3VL


def transpose_experts(tensors):
    return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}


class Qwen3VLMoe(Qwen3VL):
    # The prompter is the dense model's.
    cases = ("text", "images", "image and video")

    def config(self, text, **rest):
        experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "mlp_only_layers": [1]}
        return hf.Qwen3VLMoeConfig(text_config=text | experts, **rest)

    def publish(self, tensors):
        """Published experts are [experts, inputs, outputs], and transformers 5 holds them the other way round."""
        down = next(tensor for name, tensor in tensors.items() if name.endswith("experts.down_proj"))
        width = len(tensors["model.language_model.norm.weight"])
        return tensors if down.shape[2] == width else transpose_experts(tensors)

    def published_config(self):
        """Qwen3-VL-30B-A3B-Instruct."""
        sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48, "num_key_value_heads": 4}
        experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        return {
            "model_type": "qwen3_vl_moe",
            "tie_word_embeddings": False,
            "text_config": PUBLISHED_TEXT | sizes | experts,
            "vision_config": PUBLISHED_VISION | {"model_type": "qwen3_vl_moe", "out_hidden_size": 2048},
        }

    def enlarge(self, config):
        super().enlarge(config)
        config.text_config.moe_intermediate_size = 256


SUBJECT = Qwen3VLMoe()
