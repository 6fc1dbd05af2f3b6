"""HyperCLOVAX-SEED-Vision v1, which transformers lacks, composed from its modules and timm's and none of Shardline's.

It takes the long way on purpose: whole maps are stitched and cropped, and a video's frames go through canvases.
"""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_transforms import divide_to_patches, pad, resize
from transformers.models.llava_next.modeling_llava_next import unpad_image

from tests.support.conversations import Clip
from tests.support.subject import Answer, content


class Abstractor(nn.Module):
    def __init__(self, config, patches, width, outputs):
        # Only tests of this family should wait for timm to import.
        from timm.layers import LayerNorm, LayerNorm2d
        from timm.models.regnet import RegStage

        super().__init__()
        self.prenorm = LayerNorm(width) if config.proj_prenorm else nn.Identity()
        self.pos_emb = nn.Parameter(torch.zeros(1, patches, width)) if config.proj_pos_emb else 0
        first, second = (RegStage(3, width, width, 1, 1, act_layer=nn.SiLU, norm_layer=LayerNorm2d) for _ in range(2))
        self.net = nn.ModuleList([first, nn.Identity(), second])
        self.readout = nn.Sequential(nn.Linear(width, outputs), nn.SiLU(), nn.Linear(outputs, outputs))

    def forward(self, states, queries):
        states = self.prenorm(states) + self.pos_emb
        maps = states.mT.unflatten(2, [math.isqrt(states.shape[1])] * 2)
        pooled = nn.AdaptiveAvgPool2d(math.isqrt(queries))(self.net[0](maps))
        return self.readout(self.net[2](pooled).flatten(2).mT)


class Model(nn.Module):
    def __init__(self, raw):
        super().__init__()
        self.config = config = SimpleNamespace(**raw)
        vision, text = hf.SiglipVisionConfig(**config.vision_config), hf.LlamaConfig(**config.text_config)
        self.vision_model = hf.SiglipVisionModel(vision)
        self.language_model = hf.LlamaForCausalLM(text)
        self.image_newline = nn.Parameter(torch.zeros(text.hidden_size))
        width, outputs = vision.hidden_size, text.hidden_size
        if config.mm_projector_type == "cabstractor":
            self.mm_projector = Abstractor(config, (vision.image_size // vision.patch_size) ** 2, width, outputs)
        elif config.mm_projector_type == "linear":
            self.mm_projector = nn.Linear(width, outputs)
        else:
            inner = width * {"mlp": 1, "inverted_mlp": 2}[config.mm_projector_type]
            self.mm_projector = nn.Sequential()
            for name, layer in ("fc1", nn.Linear(width, inner)), ("act", nn.GELU()), ("fc2", nn.Linear(inner, outputs)):
                self.mm_projector.add_module(name, layer)

    def published(self):
        """The tensors under their published names, which nest `vision_model` twice whatever transformers does."""
        names = {name: re.sub(r"^(vision_model\.)+", "vision_model." * 2, name) for name in self.state_dict()}
        return {names[name]: tensor for name, tensor in self.state_dict().items()}

    def features(self, pixels, queries):
        states = self.vision_model(pixels, output_hidden_states=True).hidden_states[self.config.use_nth_layer]
        pools = self.config.mm_projector_type == "cabstractor"
        return self.mm_projector(states, queries) if pools else self.mm_projector(states)


class Reference:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.model = Model(json.loads((folder / "config.json").read_text())).eval().requires_grad_(False)
        stored = load_file(folder / "model.safetensors")
        for name, tensor in self.model.published().items():
            tensor.copy_(stored[name])
        self.model.to(device)
        # Not `to(dtype)`, which would round the rotary frequencies too.
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(dtype)
        self.config = self.model.config
        self.settings = SimpleNamespace(**json.loads((folder / "preprocessor_config.json").read_text()))
        self.tile = self.settings.crop_size["height"]
        self.tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)

    def centred(self, pixels, inner, outer):
        """Sizes are (height, width), and pixels [height, width, 3]."""
        resized = resize(pixels, inner, self.settings.resample, input_data_format="channels_last")
        margins = [((big - small) // 2, (big - small + 1) // 2) for small, big in zip(inner, outer, strict=True)]
        grey = int(self.settings.image_mean[0] * 255)
        return pad(resized, tuple(margins), constant_values=grey, input_data_format="channels_last")

    def tiles(self, pixels):
        """The tiles as [3, height, width] bytes, and their grid as (rows, columns)."""
        canvas = select_best_resolution(pixels.shape[:2], self.settings.possible_resolutions)
        fitted = self.centred(pixels, get_patch_output_size(pixels, canvas, "channels_last"), canvas)
        return divide_to_patches(fitted.transpose(2, 0, 1), self.tile), [length // self.tile for length in canvas]

    def thumbnail(self, pixels):
        longest = max(pixels.shape[:2])
        inner = [math.ceil(length / longest * self.tile) for length in pixels.shape[:2]]
        outer = [self.tile] * 2
        return self.centred(pixels, inner if self.settings.pad_to_square else outer, outer).transpose(2, 0, 1)

    def features(self, tiles, queries):
        mean, std = (np.reshape(values, (3, 1, 1)) for values in (self.settings.image_mean, self.settings.image_std))
        pixels = torch.from_numpy((np.stack(tiles) / 255 - mean) / std)
        return self.model.features(pixels.to(self.model.image_newline), queries)

    def image(self, image):
        pixels = np.asarray(image)
        tiles, grid = self.tiles(pixels)
        features = self.features([self.thumbnail(pixels), *tiles], self.config.num_queries_vis_abstractor_image)
        side = math.isqrt(features.shape[1])
        stitched = features[1:].reshape(*grid, side, side, -1).permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)
        if self.config.unpad:
            stitched = unpad_image(stitched, pixels.shape[:2])
            stitched = torch.cat(
                [stitched, self.model.image_newline.view(-1, 1, 1).expand(-1, stitched.shape[1], 1)], 2
            )
        return torch.cat([features[0], stitched.flatten(1).T])

    def video(self, clip):
        """A frame every 0.4 s, or fewer to fit. Nine make a square canvas, and those left over make a strip."""
        total = len(clip.frames)
        count = np.clip(int(total / clip.rate * 2.5), 1, min(total, 9 * self.config.max_image_cnt))
        frames = [Image.fromarray(clip.frames[index * total // count]) for index in range(count)]
        tiles = []
        for start in range(0, count, 9):
            group = frames[start : start + 9]
            across = 3 if len(group) == 9 else len(group)
            canvas = Image.new("RGB", (across * self.tile, len(group) // across * self.tile))
            for index, frame in enumerate(group):
                corner = index % across * self.tile, index // across * self.tile
                canvas.paste(frame.resize((self.tile, self.tile)), corner)
            tiles += [(tile, index == 0) for index, tile in enumerate(self.tiles(np.asarray(canvas))[0])]
        if self.config.first_last_frames_slow:
            tiles = [(tile, index in (0, len(tiles) - 1)) for index, (tile, _) in enumerate(tiles)]
        queries = self.config.num_queries_vis_abstractor_video_fast, self.config.num_queries_vis_abstractor_video_slow
        return torch.cat([self.features([tile], queries[slow])[0] for tile, slow in tiles])

    def embeddings(self, conversation):
        """The prompt's token ids, and the [tokens, width] embeddings that `model.language_model` takes for them."""
        messages = [{"role": role, "content": [content(part) for part in parts]} for role, parts in conversation]
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media = iter(part for _, parts in conversation for part in parts if not isinstance(part, str))
        table = self.model.language_model.get_input_embeddings().weight
        prompt, rows = [], []
        for token in self.tokenizer.encode(text):
            if token in (self.config.image_token_id, self.config.video_token_id):
                part = next(media)
                rows.append(self.video(part) if isinstance(part, Clip) else self.image(part))
            else:
                rows.append(table[token, None])
            prompt += [token] * len(rows[-1])
        return prompt, torch.cat(rows)

    def generate_batch(self, conversations, count):
        """For prompts of equal length."""
        rows = torch.stack([self.embeddings(each)[1] for each in conversations])
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        self.model.language_model.generate(inputs_embeds=rows, attention_mask=rows.new_ones(rows.shape[:2]), **options)

    def answer(self, conversation, count):
        """`count` greedy tokens, end-of-text or not, and the logits that each was chosen from."""
        prompt, embeddings = self.embeddings(conversation)
        result = self.model.language_model.generate(
            inputs_embeds=embeddings[None],
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long, device=embeddings.device),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return Answer(prompt, result.sequences[0].tolist(), torch.cat(result.logits).float().cpu())
