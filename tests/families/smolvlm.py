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
            vision_config=VIT | dict(image_size=56),
            scale_factor=2,
            **token_ids(tokenizer, "image", "pad"),
        )
        sizes = dict(size={"longest_edge": 112}, max_image_size={"longest_edge": 56})
        return config, hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**sizes),
            tokenizer,
            hf.SmolVLMVideoProcessor(**sizes, num_frames=4, fps=1),
            image_seq_len=4,
            chat_template=chat_template(
                bos, "{{ m.role | capitalize }}: ", eos + "\n", "Assistant:", image="<image>", video="<video>"
            ),
        )


SUBJECT = SmolVLM()
