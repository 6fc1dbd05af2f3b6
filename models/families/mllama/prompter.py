"""Turns an image into one piece, and says which rows of the images each token sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardline.models.blocks.pixels import AS_BYTES, pixel_piece
from shardline.models.contract.prompt import Item, Message, Modality, Prompt
from shardline.models.contract.prompter import Decoded, Options, Prompter, items_of, with_spans
from shardline.models.families.mllama.tower import tile_rows

BEFORE_IMAGES = 1
"""The tag of the tokens that precede a prompt's first image."""

# The published template takes a system message for a string, and would print a list of parts as Python does.
SYSTEM_AS_STRING = (
    "{% if messages[0].role == 'system' %}"
    "{% set text = messages[0].content | map(attribute='text') | join %}"
    "{% set messages = [{'role': 'system', 'content': text}] + messages[1:] %}"
    "{% endif %}"
)


def image_rows(config: Any) -> int:
    tiles: int = config.vision_config.max_num_tiles
    return tiles * tile_rows(config.vision_config)


class MllamaPrompter(Prompter):
    # One step encodes all of a request's images, so their number bounds the memory that it needs.
    takes: Mapping[Modality, int | None] = {"image": 8}
    options = frozenset({"tiling"})

    def chat_template(self) -> str | None:
        template = super().chat_template()
        return template and SYSTEM_AS_STRING + template

    def process(self, media: Decoded, options: Options) -> Item:
        """The tiles attend to each other, so the image is one piece. The layout is the rows of its real tiles."""
        images, rows = self.processor.image_processor, image_rows(self.config)
        most_tiles = images.max_image_tiles if options.get("tiling", True) else 1
        result = images([[media]], max_image_tiles=most_tiles, **AS_BYTES)
        tiles = result["pixel_values"][0, 0, : result["num_tiles"][0][0]]
        piece = pixel_piece(tiles, images, rows, cost=rows)
        piece.arrays["arrangement"] = result["aspect_ratio_ids"][0].numpy()
        return Item("image", self.marker("image"), [piece], len(tiles) * tile_rows(self.config.vision_config))

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """A token sees the real tiles of the latest run of adjacent images, or if it precedes them all, every tile.
        The memory has the real tiles first and the blank ones last, which makes each of those one range."""
        items, token_ids = items_of(messages), self.tokenize(messages)
        if not items:
            return Prompt(token_ids)
        real = np.array([item.layout for item in items])
        is_blank = (np.arange(image_rows(self.config)) >= real[:, None]).ravel()
        memory_rows = is_blank.argsort(kind="stable").argsort()

        places = np.flatnonzero(np.equal(token_ids, self.placeholder("image")))
        ends = real.cumsum()
        opens_run = np.diff(places, prepend=-2) > 1
        run_starts = np.maximum.accumulate(np.where(opens_run, ends - real, 0))
        images_so_far = places.searchsorted(np.arange(len(token_ids)), "right")
        ranges = np.array([[0, *run_starts], [len(memory_rows), *ends]])[:, images_so_far]
        tags = np.where(images_so_far, 0, BEFORE_IMAGES)
        prompt = Prompt(token_ids, tags=tags, cross_length=len(memory_rows), cross_ranges=ranges)
        return with_spans(prompt, items, memory_rows)
