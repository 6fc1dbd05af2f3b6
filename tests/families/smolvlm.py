"""A tiny SmolVLM2."""

import re

import torch
import transformers as hf

from tests.support.conversations import Clip, ask
from tests.support.subject import GQA_DECODER, VIT, Reference, Subject, content
from tests.support.tokenizing import byte_tokenizer, chat_template, token_ids, wrap


class MixingReference(Reference):
    """transformers' processor takes images or videos but not both, so each is processed alone and they are joined."""

    def inputs(self, conversation, *more):
        media = [part for _, parts in conversation for part in parts if not isinstance(part, str)]
        if len({isinstance(part, Clip) for part in media}) < 2:
            return super().inputs(conversation, *more)
        tokenizer = self.processor.tokenizer
        alone = [Reference.inputs(self, ask("[[", part, "]]")) for part in media]
        texts = (re.search(r"\[\[(.*)]]", tokenizer.decode(each["input_ids"][0]), re.DOTALL)[1] for each in alone)
        messages = [{"role": role, "content": [content(part) for part in parts]} for role, parts in conversation]
        text = tokenizer.apply_chat_template(
            messages, chat_template=self.processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        inputs = tokenizer(re.sub("<image>|<video>", lambda _: next(texts), text), return_tensors="pt")
        return {**inputs.to(self.model.device), "pixel_values": torch.cat([each["pixel_values"] for each in alone], 1)}


class SmolVLM(Subject):
    cases = (*Subject.cases, "video", "image and video")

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

    def reference(self, folder, dtype=torch.float32, device="cpu"):
        return MixingReference(folder, dtype, device)


SUBJECT = SmolVLM()
