"""A tiny LLaVA 1.5."""

import transformers as hf

from tests.support.subject import GQA_DECODER, VIT, Subject
from tests.support.tokenizing import chat_template, piece_tokenizer, token_ids, wrap


class Llava(Subject):
    def parts(self, folder):
        core = piece_tokenizer(["<pad>", "<s>", "</s>", "<image>"])
        tokenizer = wrap(core, "<s>", "</s>", "<pad>", image_token="<image>")
        config = hf.LlavaConfig(
            text_config=hf.LlamaConfig(**GQA_DECODER, **token_ids(tokenizer)),
            vision_config=hf.CLIPVisionConfig(**VIT, image_size=56),
            image_token_index=tokenizer.image_token_id,
            image_seq_length=16,
        )
        return config, hf.LlavaProcessor(
            hf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56}),
            tokenizer,
            patch_size=14,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=chat_template("", "{{ m.role | upper }}: ", " ", "ASSISTANT:", image="<image>\n"),
        )

    def published_config(self):
        text = {"model_type": "llama", "vocab_size": 32064, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        return {"model_type": "llava", "text_config": text, "image_token_index": 32000}

    def publish(self, tensors):
        return {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in tensors.items()}


SUBJECT = Llava()
