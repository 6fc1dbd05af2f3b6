"""A tiny SmolVLM2."""

import transformers as hf

from tests.support.subject import GQA_DECODER, VIT, Subject
from tests.support.tokenizing import byte_tokenizer, chat_template, token_ids, wrap


class SmolVLM(Subject):
    def parts(self, folder):
        bos, eos, pad = "<|im_start|>", "<end_of_utterance>", "<|im_end|>"
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        core = byte_tokenizer([bos, pad, "<global-img>", *tiles, "<fake_token_around_image>", "<image>", eos])
        tokenizer = wrap(core, bos, eos, pad, add_bos=False, image_token="<image>")
        config = hf.SmolVLMConfig(
            text_config=hf.LlamaConfig(**GQA_DECODER, **token_ids(tokenizer)),
            vision_config=VIT | {"image_size": 56},
            scale_factor=2,
            **token_ids(tokenizer, "image", "pad"),
        )
        sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
        return config, hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**sizes),
            tokenizer,
            hf.SmolVLMVideoProcessor(**sizes, num_frames=4, fps=1),
            image_seq_len=4,
            chat_template=chat_template(
                bos, "{{ m.role | capitalize }}: ", eos + "\n", "Assistant:", image="<image>", video="<video>"
            ),
        )

    def published_config(self):
        """SmolVLM2-2.2B."""
        text = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "vocab_size": 49280}
        vision = {"intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 384, "patch_size": 14}
        return {"model_type": "smolvlm", "text_config": text, "vision_config": vision, "scale_factor": 3}


SUBJECT = SmolVLM()
