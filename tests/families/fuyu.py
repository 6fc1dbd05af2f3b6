"""A tiny Fuyu. Like the published one, it has no chat template."""

import torch
import transformers as hf

from tests.support.conversations import ask, picture
from tests.support.subject import DECODER, SCALES, Reference, Subject
from tests.support.tokenizing import piece_tokenizer, token_ids, wrap


class Fuyu(Subject):
    cases = ("text", "image")

    def parts(self, folder):
        # As published, the markers are ordinary pieces that text can spell.
        end = "|ENDOFTEXT|"
        markers = ["<s>", end, "|SPEAKER|", "|NEWLINE|", "|IMAGEEND|"]
        tokenizer = wrap(piece_tokenizer(["<pad>"], markers), end, end, "<pad>")
        rope = {"rope_type": "default", "rope_theta": 25000.0, "partial_rotary_factor": 0.5}
        config = hf.FuyuConfig(
            text_config=hf.PersimmonConfig(**DECODER, **token_ids(tokenizer, "eos", "pad"), rope_parameters=rope),
            hidden_size=DECODER["hidden_size"],  # transformers 5.17 sizes the patch projection by this one.
            patch_size=10,
            image_token_id=tokenizer.convert_tokens_to_ids("|SPEAKER|"),
        )
        images = hf.FuyuImageProcessor(size={"height": 60, "width": 80}, patch_size={"height": 10, "width": 10})
        return config, hf.FuyuProcessor(images, tokenizer)

    def scales(self):
        # The outputs hardly vary by position, so at full size they would make one token win every step.
        outputs = {"*self_attn.dense.weight": (0.0, 0.08), "*dense_4h_to_h.weight": (0.0, 0.04)}
        return outputs | {"*q_layernorm.weight": (4.0, 0.8)} | SCALES

    def published_config(self):
        sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 36, "num_attention_heads": 64}
        rope = {"rope_theta": 25000.0, "partial_rotary_factor": 0.5}
        return {"model_type": "fuyu", "vocab_size": 262144, "patch_size": 30, **sizes, **rope}

    def enlarge(self, config):
        sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 7}
        config.text_config.update(sizes)
        config.hidden_size = sizes["hidden_size"]

    def conversations(self):
        turns = [*ask("Hello."), ("assistant", ["Hello."]), *ask("And this?", picture(3, (23, 41)))]
        return super().conversations() | {"turns": turns, "tall": ask(picture(4, (70, 200)), "What is this?")}

    def reference(self, folder, dtype=torch.float32, device="cpu"):
        return FuyuReference(folder, dtype, device)


class FuyuReference(Reference):
    def inputs(self, *conversations):
        parts = [[part for _, parts in each for part in parts] for each in conversations]
        texts = ["".join(part + "\n" for part in each if isinstance(part, str)) for each in parts]
        images = [part for each in parts for part in each if not isinstance(part, str)]
        inputs = self.processor(images=images or None, text=texts, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)


SUBJECT = Fuyu()
