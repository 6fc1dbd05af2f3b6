"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from shardline.cluster.client import DEFAULT_ADDRESS, Client
from shardline.cluster.composing import media
from shardline.workers.settings import DType, EncoderParallel, Quantize

Command = Callable[..., Any]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def group(parameter: str, build: Callable[..., Any], **options: dict[str, Any]) -> Callable[[Command], Command]:
    """Adds options to a command, which gets `build` of those that were given, as `parameter`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def grouped(**values: Any) -> Any:
            given = {name: value for name in options if (value := values.pop(name)) not in (None, ())}
            return command(**values, **{parameter: build(**given)})

        for name, option in reversed(options.items()):
            settings: dict[str, Any] = {"default": () if option.get("multiple") else None} | option
            flag = settings.pop("flag", "--" + name.replace("_", "-"))
            click.option(flag, name, **settings)(grouped)
        return grouped

    return decorate


def _adapters(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    folders = {}
    for name, _, path in (value.partition("=") for value in values):
        if not name or not path or name in folders:
            raise click.BadParameter("Each adapter is NAME=PATH, with a name of its own.")
        folders[name] = str(Path(path).expanduser().absolute())
    return folders or None


SHAPE: dict[str, dict[str, Any]] = {
    "tp": {"type": int, "help": "Ranks that share each layer."},
    "pp": {"type": int, "help": "Pipeline stages."},
    "replicas": {"type": int, "help": "Copies of the model."},
}
shape_options = group("shape", dict, **SHAPE)

model_options = group(
    "settings",
    dict,
    **SHAPE,
    max_replicas={"type": int, "help": "Autoscale from --replicas, which may be 0, up to this."},
    dtype={"type": click.Choice(get_args(DType))},
    quantize={"type": click.Choice(get_args(Quantize)), "help": "Convert the weights as they load."},
    encoder_parallel={"type": click.Choice(get_args(EncoderParallel)), "help": "Deal tiles out, or shard the towers."},
    device={"type": click.Choice(["auto", "cuda", "cpu"])},
    max_context={"type": int, "help": "The most tokens in a prompt and its answer."},
    max_batch={"type": int, "help": "The most requests that a replica runs at once."},
    cache_tokens={"type": int, "help": "The size of a replica's KV cache."},
    lora={
        "multiple": True,
        "metavar": "NAME=PATH",
        "callback": _adapters,
        "help": "A LoRA adapter, asked for by NAME.",
    },
    cuda_graphs={"flag": "--cuda-graphs/--no-cuda-graphs", "help": "Whether a GPU replays decode steps as graphs."},
    triton_kernels={"flag": "--triton-kernels/--no-triton-kernels", "help": "Without, a GPU runs plain PyTorch."},
    symmetric_memory={"flag": "--symmetric-memory/--no-symmetric-memory", "help": "Without, GPUs use NCCL alone."},
    random_weights={"is_flag": True, "help": "Load no weights, for benchmarks."},
)

# Read as the options are, so that a missing file does not cost a model's start.
MEDIA: dict[str, Any] = {
    "multiple": True,
    "metavar": "FILE",
    "callback": lambda _context, _parameter, files: tuple(map(media, files)),
    "help": "A path or a URL; repeat for several.",
}

question_options = group(
    "request",
    dict,
    images=MEDIA | {"flag": "--image"},
    audio=MEDIA,
    videos=MEDIA | {"flag": "--video"},
    tiling={"flag": "--tiling/--no-tiling", "help": "Whether a large image is cut into tiles."},
    max_pixels={"type": int, "help": "The most pixels that an image or frame keeps."},
    frame_rate={"type": float, "help": "Frames taken from each second of a video."},
    max_frames={"type": int, "help": "The most frames taken from a video."},
    max_tokens={"type": int},
    temperature={"type": float},
    top_p={"type": float},
    top_k={"type": int},
    min_p={"type": float},
    seed={"type": int},
    repetition_penalty={"type": float},
    frequency_penalty={"type": float},
    presence_penalty={"type": float},
    ignore_eos={"is_flag": True, "help": "Go on past the end-of-text token."},
    logprobs={"type": int, "metavar": "N", "help": "Print a line of JSON for each token, with the N likeliest."},
    json_schema={"metavar": "JSON", "help": "A JSON Schema that the answer must satisfy."},
    stop={"multiple": True, "help": "End the answer before this text."},
    priority={"type": int, "help": "Among this key's requests, a lower number is served first. The default is 0."},
)


def connection(key_variable: str, build: Callable[..., Any] = Client) -> Callable[[Command], Command]:
    return group(
        "client",
        build,
        address={"envvar": "SHARDLINE_ADDRESS", "default": DEFAULT_ADDRESS, "show_default": True, "show_envvar": True},
        api_key={"flag": "--key", "envvar": key_variable, "show_envvar": True},
        tls={"is_flag": True, "help": "Use TLS, trusting the system's authorities."},
        tls_ca={"type": FILE, "help": "Use TLS, trusting this authority."},
        tls_cert={"type": FILE, "help": "This client's certificate, for mutual TLS."},
        tls_key={"type": FILE},
    )
