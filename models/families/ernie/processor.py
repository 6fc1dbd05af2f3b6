"""Reads a checkpoint's tokenizer, template and media settings, from transformers' files or from Baidu's.

Baidu's name classes that exist only as remote code, so they are read as data.
"""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import import_protobuf
from transformers.tokenization_utils_base import generate_merges

from shardline.models.errors import SetupError
from shardline.models.families.ernie.config import only
from shardline.models.loading.json_files import read_json

IMAGE, VIDEO = "<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"
FENCES = ["<|IMAGE_START|>", "<|IMAGE_END|>", "<|VIDEO_START|>", "<|VIDEO_END|>"]
# Baidu's defaults, which its files leave unsaid.
BAIDU_LIMITS = {
    "image_min_pixels": 4 * 28 * 28,
    "image_max_pixels": 6177 * 28 * 28,
    "video_min_pixels": 299 * 28 * 28,
    "video_max_pixels": 1196 * 28 * 28,
    "video_min_frames": 16,
    "video_max_frames": 180,
    "video_fps": 2,
}


class Processor:
    """Stands in for transformers' processor, which loads neither Baidu's files nor a checkpoint without a font."""

    def __init__(self, folder: Path) -> None:
        settings = transformers.Ernie4_5_VLMoeProcessor.get_processor_dict(folder)[0]
        images = transformers.Ernie4_5_VLMoeImageProcessor.get_image_processor_dict(folder)[0]
        videos = transformers.BaseVideoProcessor.get_video_processor_dict(folder)[0]
        if "video_processor_type" not in videos:
            images, videos = _baidu_media(images, BAIDU_LIMITS | settings)
        self.image_processor: Any = transformers.Ernie4_5_VLMoeImageProcessor(**images)
        self.video_processor: Any = transformers.Ernie4_5_VLMoeVideoProcessor(**videos)
        font = folder / Path(self.video_processor.font or "").name
        self.font = font if font.is_file() else None

        converted = (folder / "tokenizer.json").exists()
        self.tokenizer = (
            transformers.TokenizersBackend.from_pretrained(folder) if converted else _baidu_tokenizer(folder)
        )
        template = settings.get("chat_template") or self.tokenizer.chat_template or ""
        # Baidu's vocabulary has one placeholder, and its template has a stand-in for each modality.
        self.chat_template = template.replace("<|image@placeholder|>", IMAGE).replace("<|video@placeholder|>", IMAGE)
        self.image_token, self.video_token = IMAGE, VIDEO if VIDEO in template else IMAGE


def _baidu_media(pixels: dict[str, Any], limits: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    images, videos = (
        only(pixels, "image_mean", "image_std", "resample", "rescale_factor")
        | {"size": {"shortest_edge": limits[f"{kind}_min_pixels"], "longest_edge": limits[f"{kind}_max_pixels"]}}
        for kind in ("image", "video")
    )
    return images, videos | {key: limits[f"video_{key}"] for key in ("min_frames", "max_frames", "fps")}


def _baidu_tokenizer(folder: Path) -> Any:
    """A SentencePiece BPE. transformers' own conversion would make the digits special, and drop them from answers."""
    try:
        pieces = import_protobuf().ModelProto.FromString((folder / "tokenizer.model").read_bytes()).pieces
    except FileNotFoundError:
        raise SetupError("The checkpoint has neither a tokenizer.json nor a tokenizer.model.") from None
    added, settings = read_json(folder, "added_tokens.json"), read_json(folder, "tokenizer_config.json")
    mergeable = {piece.piece: index for index, piece in enumerate(pieces) if piece.type == piece.NORMAL}
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece.piece: index for index, piece in enumerate(pieces)} | added,
        merges=generate_merges(mergeable),
        add_prefix_space=False,
        add_bos_token=False,
        chat_template=settings.get("chat_template"),
    )
    special = {IMAGE, *FENCES, "<|begin_of_sentence|>", "<|end_of_sentence|>"}
    special.update(piece.piece for piece in pieces if piece.type == piece.CONTROL)
    whole = [*(piece.piece for piece in pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED)), *added]
    tokenizer.add_tokens([AddedToken(token, normalized=False, special=token in special) for token in whole])
    return tokenizer
