"""A family under test: how to write a tiny random checkpoint of it, and how to get reference answers from that."""

import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
import transformers as hf
from PIL.Image import Image
from safetensors.torch import load, save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.video_utils import VideoMetadata

from shardline.models.registry import native_config
from tests.support.conversations import CASES, Clip
from tests.support.tokenizing import VOCAB, token_ids

DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
# Two KV heads are split at TP 2, and shared unevenly at TP 3.
GQA_DECODER = DECODER | {"num_key_value_heads": 2}
VIT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "patch_size": 14}

# A pattern of tensor names, with their mean and deviation. The first match wins. Any other vector is a gain near one,
# and any other matrix preserves the variance of its input.
SCALES = {
    "*embed_tokens.weight": (0.0, 1.0),
    "*lm_head.weight": (0.0, 0.3),
    # Sharp attention keeps positions and single media tokens from being averaged away.
    "*language_model*self_attn.q_proj.weight": (0.0, 0.5),
    "*q_proj.weight": (0.0, 0.3),
    "*class_embedding": (0.0, 0.5),
    "*bias": (0.0, 0.1),
}

PADDED = {"padding": True, "padding_side": "left"}


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    logits: torch.Tensor


class Subject:
    cases = ("text", "image", "images", "turns")

    def parts(self, folder):
        """A transformers config and processor."""
        raise NotImplementedError

    def scales(self):
        return SCALES

    def publish(self, tensors):
        """Close the gaps between what transformers saves and what published checkpoints hold."""
        return tensors

    def published_config(self):
        """The config.json of the best-known checkpoint."""
        raise NotImplementedError

    def published_native_config(self):
        return native_config(self.published_config())

    def published_shapes(self):
        """That checkpoint's tensors, by name."""
        with torch.device("meta"):
            model = hf.AutoModelForImageTextToText.from_config(self.published_native_config())
        tensors = self.publish(revert_weight_conversion(model, model.state_dict()))
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def enlarge(self, config):
        """Grow the tiny config until arithmetic, not Python, sets the pace: about 50 million decoder weights."""
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "head_dim": 64}
        config.text_config.update(sizes | {"num_key_value_heads": 4, "num_hidden_layers": 8})

    def write(self, folder, mid_sized=False):
        folder.mkdir(parents=True, exist_ok=True)
        config, processor = self.parts(folder)
        if mid_sized:
            self.enlarge(config)
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        self.randomise(model)
        # Greedy decoding should neither stop early nor produce a media placeholder.
        head = model.get_output_embeddings().weight.data
        markers = {*processor.tokenizer.added_tokens_decoder, config.image_token_id}
        head[[marker for marker in markers if marker < len(head)]] *= 0.1
        model.generation_config = hf.GenerationConfig(**token_ids(processor.tokenizer))
        model.save_pretrained(folder)
        weights = folder / "model.safetensors"
        save_file(self.publish(load(weights.read_bytes())), weights, metadata={"format": "pt"})
        processor.save_pretrained(folder)
        return folder

    def randomise(self, model):
        """Leave no tensor at a neutral value."""
        family = type(self).__module__.rpartition(".")[2]
        for name, tensor in model.named_parameters():
            fan_in = tensor[0].numel() if tensor.ndim == 4 else tensor.shape[-1] if tensor.ndim else 1
            default = (0.0, fan_in**-0.5) if tensor.ndim > 1 else (1.0, 0.2)
            mean, std = next((scale for pattern, scale in self.scales().items() if fnmatchcase(name, pattern)), default)
            generator = torch.Generator().manual_seed(zlib.crc32(f"0/{family}/{name}".encode()))
            tensor.data.normal_(mean, std, generator=generator)

    def conversations(self):
        return {name: CASES[name] for name in self.cases}

    def reference(self, folder, dtype=torch.float32, device="cpu"):
        return Reference(folder, dtype, device)


class Reference:
    """transformers' answers."""

    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)

    def inputs(self, *conversations):
        messages = [
            [{"role": role, "content": [content(part) for part in parts]} for role, parts in each]
            for each in conversations
        ]
        clips = [part for each in conversations for _, parts in each for part in parts if isinstance(part, Clip)]
        metadata = [VideoMetadata(len(clip.frames), clip.rate, duration=len(clip.frames) / clip.rate) for clip in clips]
        inputs = self.processor.apply_chat_template(
            messages,
            chat_template=self.processor.chat_template or self.processor.tokenizer.chat_template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=({"video_metadata": metadata} if clips else {}) | (PADDED if conversations[1:] else {}),
        )
        return inputs.to(self.model.device, self.model.dtype)

    def answer(self, conversation, count):
        """`count` greedy tokens, end-of-text or not, and the logits that each was chosen from."""
        inputs = self.inputs(conversation)
        result = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        return Answer(prompt, result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).float().cpu())

    def generate_batch(self, conversations, count):
        self.model.generate(**self.inputs(*conversations), max_new_tokens=count, do_sample=False, eos_token_id=None)


def content(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image", "image": part}
    return (
        {"type": "video", "video": part.frames} if isinstance(part, Clip) else {"type": "audio", "audio": part.samples}
    )
