"""Turns an image into one piece, and a sound into a spectrogram for each clip."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardline.models.blocks.pixels import AS_BYTES, pixel_piece
from shardline.models.blocks.sound import split_at_pauses
from shardline.models.contract.prompt import Item, Message, Modality
from shardline.models.contract.prompter import Decoded, Options, Prompter, Sound
from shardline.models.errors import InputError
from shardline.models.families.gemma3n.config import audio_piece, image_size
from shardline.models.families.gemma3n.towers import frames_per_row


class Gemma3nPrompter(Prompter):
    takes: Mapping[Modality, int | None] = {"image": None, "audio": None}

    def clips(self, sound: Sound) -> list[Sound]:
        frames = self.config.audio_soft_tokens_per_image * frames_per_row(self.config.audio_config)
        seconds = frames * self.processor.feature_extractor.hop_length // self.sample_rate
        return split_at_pauses(sound, seconds * self.sample_rate, self.sample_rate)

    def process(self, media: Decoded, options: Options) -> Item:
        if isinstance(media, Sound):
            pieces = [audio_piece(self.config, self._spectrogram(clip)) for clip in self.clips(media)]
            return Item("audio", self.processor.full_audio_sequence * len(pieces), pieces)
        images = self.processor.image_processor
        piece = pixel_piece(images(media, **AS_BYTES)["pixel_values"][0], images, *image_size(self.config))
        return Item("image", self.processor.full_image_sequence, [piece])

    def tokenize(self, messages: Sequence[Message]) -> list[int]:
        """The template copies a system message's first part into the next turn, and would lose anything else."""
        if messages and messages[0].role == "system":
            system, *turns = messages
            texts = [part for part in system.parts if isinstance(part, str)]
            if len(texts) < len(system.parts) or not turns:
                raise InputError("This model takes a system message only as text, and only before a user's message.")
            messages = [Message("system", ["".join(texts)]), *turns]
        return super().tokenize(messages)

    def _spectrogram(self, clip: Sound) -> NDArray[np.float32]:
        extractor = self.processor.feature_extractor
        # Less than one frame, and the sample after it, would give no features at all.
        samples = np.pad(clip.samples, (0, max(0, extractor.frame_length + 1 - len(clip.samples))))
        with np.errstate(all="ignore"):
            features = np.asarray(extractor([samples], truncation=False, max_length=None)["input_features"][0])
        if not np.isfinite(features).all():
            raise InputError("The audio has samples that are infinite or not numbers.")
        return features
