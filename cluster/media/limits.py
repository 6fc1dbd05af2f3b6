"""How much media one part of a request may hold."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    pixels: int = 80_000_000
    """The most pixels in an image."""
    frame_pixels: int = 36_000_000
    """The most pixels in one frame of a video."""
    frames: int = 1024
    """The most frames that are kept from a video."""
    frames_bytes: int = 512 * 2**20
    """The most bytes that a video's kept frames fill. Frames are shrunk to fit."""
    stored_frames: int = 250_000
    """The most frames in a video file."""
    video_seconds: float = 3600
    """The longest video."""
    audio_seconds: float = 1800
    """The longest sound."""
    url_hosts: tuple[str, ...] = ()
    """Where http(s) URLs may point: `host` for the scheme's usual port, or `host:port`."""
    url_seconds: float = 30
    """The longest that fetching a URL may take, redirects included."""
    url_redirects: int = 5
    """The most redirects that a fetch follows."""
