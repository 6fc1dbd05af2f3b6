"""A tiny Llama 3.2 Vision."""

import torch
import transformers as hf

from tests.support.conversations import ask, picture
from tests.support.subject import GQA_DECODER, SCALES, Subject
from tests.support.tokenizing import byte_tokenizer, chat_template, token_ids, wrap

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


class Mllama(Subject):
    def parts(self, folder):
        bos, eos, pad = "<|begin_of_text|>", "<|eot_id|>", "<|finetune_right_pad_id|>"
        core = byte_tokenizer([bos, pad, "<|start_header_id|>", "<|end_header_id|>", eos, "<|python_tag|>"])
        # The image token lies just past the vocabulary: it has an embedding but no logit.
        tokenizer = wrap(core, bos, eos, pad, image_token="<|image|>")
        rope = ROPE | {"rope_theta": 5e5, "original_max_position_embeddings": 256}
        text = {"num_hidden_layers": 5, "cross_attention_layers": [1, 3], "rope_parameters": rope}
        config = hf.MllamaConfig(
            text_config=GQA_DECODER | token_ids(tokenizer) | text,
            vision_config={
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_hidden_layers": 3,
                "num_global_layers": 2,
                "attention_heads": 4,
                "image_size": 28,
                "intermediate_layers_indices": [1, 2],
                "vision_output_dim": 3 * 32,
            },
            image_token_index=tokenizer.image_token_id,
        )
        head = "<|start_header_id|>%s<|end_header_id|>\n\n"
        return config, hf.MllamaProcessor(
            hf.MllamaImageProcessor(size={"height": 28, "width": 28}, max_image_tiles=4),
            tokenizer,
            chat_template=chat_template(bos, head % "{{ m.role }}", eos, head % "assistant", image="<|image|>"),
        )

    def scales(self):
        return {"*cross_attn.q_norm.weight": (3.0, 0.6), "*gate": (0.7, 0.1)} | SCALES

    def published_config(self):
        """Llama-3.2-11B-Vision-Instruct. What it leaves out is transformers' default."""
        text = {"rope_theta": 5e5, "rope_scaling": ROPE | {"original_max_position_embeddings": 8192}}
        return {"model_type": "mllama", "text_config": text, "vision_config": {"image_size": 560}}

    def enlarge(self, config):
        super().enlarge(config)
        config.text_config.cross_attention_layers = [1, 6]

    def conversations(self):
        small, tall, wide = picture(4, (20, 20)), picture(5, (28, 84)), picture(6, (56, 28))
        runs = ask("First", small, tall, "and then", wide, small, "Which pair is brighter?")
        return super().conversations() | {"runs": runs}

    def reference(self, folder, dtype=torch.float32, device="cpu"):
        reference = super().reference(folder, dtype, device)
        # transformers taps these layers' outputs. The weights were trained on their inputs.
        tower = reference.model.model.vision_model
        tower.intermediate_layers_indices = [index - 1 for index in tower.intermediate_layers_indices]
        return reference


SUBJECT = Mllama()
