"""A tiny HyperCLOVAX-SEED-Vision v1."""

import json
from types import SimpleNamespace

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.conversations import ask, clip, picture
from tests.support.hyperclovax_reference import Model, Reference
from tests.support.subject import GQA_DECODER, SCALES, VIT, Subject
from tests.support.tokenizing import byte_tokenizer, chat_template, token_ids, wrap

IMAGE, VIDEO = "<|dummy3|>", "<|_unuse_missing_100270|>"


class HyperCLOVAX(Subject):
    cases = (*Subject.cases, "video", "image and video")

    def __init__(self, **changes):
        """`changes` go into config.json."""
        self.changes = changes

    def conversations(self):
        # A two by two grid with rows cropped, and a video whose last group is a single frame.
        more = {"grid": ask(picture(4, (170, 100)), "What is this?"), "long video": ask(clip(2, 10), "What happens?")}
        return super().conversations() | more

    def scales(self):
        return {
            "*pos_emb": (0.0, 0.5),
            "image_newline": (0.0, 1.0),
            "mm_projector.readout.*weight": (0.0, 0.2),
        } | SCALES

    def parts(self, folder):
        """The contents of config.json, and the tokenizer."""
        core = byte_tokenizer(["<|endoftext|>", VIDEO, IMAGE, "<|im_start|>", "<|im_end|>", "<|endofturn|>"])
        tokenizer = wrap(core, "<|endoftext|>", "<|endofturn|>", "<|endoftext|>", add_bos=False)
        head, tail = "<|im_start|>{{ m.role }}\n", "<|im_end|>\n"
        tokenizer.chat_template = chat_template("", head, tail, "<|im_start|>assistant\n", image=IMAGE, video=VIDEO)
        # Five patches across pool unevenly to three and to two.
        config = self.published_config() | {
            "text_config": GQA_DECODER | token_ids(tokenizer) | {"model_type": "llama"},
            "vision_config": VIT | {"model_type": "siglip_vision_model", "image_size": 70},
            "num_queries_vis_abstractor_image": 9,
            "num_queries_vis_abstractor_video_slow": 4,
            "num_queries_vis_abstractor_video_fast": 1,
            "max_image_cnt": 2,
            "image_token_id": core.token_to_id(IMAGE),
            "video_token_id": core.token_to_id(VIDEO),
        }
        return config | self.changes, tokenizer

    def write(self, folder, mid_sized=False):
        folder.mkdir(parents=True, exist_ok=True)
        config, tokenizer = self.parts(folder)
        if mid_sized:
            self.enlarge(SimpleNamespace(**config))
        model = Model(config)
        self.randomise(model)
        model.language_model.lm_head.weight.data[list(tokenizer.added_tokens_decoder)] *= 0.1
        tensors = {name: tensor.clone() for name, tensor in model.published().items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor_config(config)))
        hf.GenerationConfig(**token_ids(tokenizer)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    def published_config(self):
        """SEED-Vision-Instruct-3B, pieced together from its preprocessor's config, its card and other engines."""
        text = {"hidden_size": 3072, "intermediate_size": 7168, "num_hidden_layers": 32, "vocab_size": 110592}
        heads = {"num_attention_heads": 24, "num_key_value_heads": 8}
        vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
        return {
            "model_type": "hyperclovax_vlm",
            "auto_map": {"AutoConfig": "configuration_hyperclovax.HCXVisionConfig"},
            "text_config": text | heads | {"model_type": "llama", "tie_word_embeddings": True},
            "vision_config": vision | {"model_type": "siglip_vision_model", "image_size": 378, "patch_size": 14},
            "anyres": True,
            "unpad": True,
            "max_num_grids": 9,
            "use_1x1_grid": True,
            "use_nth_layer": -2,
            "mm_projector_type": "cabstractor",
            "proj_pos_emb": True,
            "proj_prenorm": False,
            "num_queries_vis_abstractor_image": 81,
            "num_queries_vis_abstractor_video_slow": 81,
            "num_queries_vis_abstractor_video_fast": 9,
            "first_last_frames_slow": False,
            "max_image_cnt": 12,
        }

    def published_shapes(self):
        with torch.device("meta"):
            model = Model(self.published_config())
        return {name: tuple(tensor.shape) for name, tensor in model.published().items()}

    def reference(self, folder, dtype=torch.float32, device="cpu"):
        return Reference(folder, dtype, device)


def preprocessor_config(config):
    tile, counts = config["vision_config"]["image_size"], range(1, 10)
    return {
        "auto_map": {"AutoImageProcessor": "image_processing_hyperclovax.HCXImageProcessor"},
        "crop_size": {"height": tile, "width": tile},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "pad_to_square": True,
        "possible_resolutions": [
            [down * tile, across * tile] for down in counts for across in counts if down * across <= 9
        ],
        "resample": 2,
    }


SUBJECT = HyperCLOVAX()
