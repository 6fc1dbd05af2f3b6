"""The tensors of Triton's vLLM backend, as the gateway's requests and answers."""

import base64
import binascii
import string
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardline.cluster.gateway.errors import quoted
from shardline.cluster.gateway.parsing import count_json_values
from shardline.cluster.protocols.fields import SamplingFields
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb
from shardline.protos import kserve_pb2 as kserve

# Each tensor's datatype. The outputs after the first are sent when the input `return_NAME` is true.
OUTPUTS = {
    "text_output": "BYTES",
    "finish_reason": "BYTES",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}
INPUTS = {
    "text_input": "BYTES",
    "image": "BYTES",
    "stream": "BOOL",
    "sampling_parameters": "BYTES",
    "exclude_input_in_output": "BOOL",
} | {f"return_{name}": "BOOL" for name in list(OUTPUTS)[1:]}
UINT32 = struct.Struct("<I")
SLICE_BYTES = 2**20
"""Base64 is decoded this much at a time, because the decoder holds the GIL."""
PARAMETER_BYTES = 2**20
PARAMETER_FIELDS = 4096


class Parameters(SamplingFields):
    lora_name: str | None = None
    json_schema: str | None = None


@dataclass
class Inference:
    request: pb.GenerateRequest
    text: str
    streams: bool
    echoes: bool
    outputs: list[str]

    def fill(self, response: kserve.ModelInferResponse, answer: pb.GenerateResponse) -> None:
        values: dict[str, str | int] = {
            "text_output": self.text + answer.text if self.echoes else answer.text,
            "finish_reason": answer.finish_reason or "None",  # As Triton spells it.
            "num_input_tokens": answer.usage.prompt_tokens,
            "num_output_tokens": len(answer.token_ids),
        }
        for name in self.outputs:
            response.outputs.add(name=name, datatype=OUTPUTS[name], shape=[1])
            if isinstance(value := values[name], str):
                response.raw_output_contents.append(UINT32.pack(len(encoded := value.encode())) + encoded)
            else:
                response.raw_output_contents.append(UINT32.pack(value))


def read_inference(source: kserve.ModelInferRequest, most_images: int) -> Inference:
    inputs = _inputs(source, most_images)
    if "text_input" not in inputs:
        raise InputError("The input text_input is missing.")
    first = {name: values[0] for name, values in inputs.items() if values}
    try:
        text = first["text_input"].decode()
    except UnicodeDecodeError:
        raise InputError("text_input is not UTF-8.") from None
    streams, echoes = first.get("stream", False), not first.get("exclude_input_in_output", True)
    if streams and echoes:
        raise InputError("exclude_input_in_output must be true when stream is.")
    outputs = [output.name for output in source.outputs] or ["text_output"]
    outputs += [name for name in OUTPUTS if first.get(f"return_{name}")]
    if foreign := set(outputs) - OUTPUTS.keys():
        raise InputError(f"There is no output {quoted(min(foreign))}; there are {', '.join(OUTPUTS)}.")
    parameters = _parameters(source, first.get("sampling_parameters"))
    images = [pb.Part(image=pb.Media(data=b"".join(_decoded(image)))) for image in inputs.get("image", [])]
    request = pb.GenerateRequest(
        model=parameters.lora_name or source.model_name,
        priority=parameters.priority,
        messages=[pb.Message(role="user", parts=[*images, pb.Part(text=text)])],
        sampling=parameters.sampling(json_schema=parameters.json_schema),
    )
    return Inference(request, text, streams, echoes, list(dict.fromkeys(outputs)))


def _inputs(source: kserve.ModelInferRequest, most_images: int) -> dict[str, list[Any]]:
    raw, inputs = source.raw_input_contents, dict[str, list[Any]]()
    if raw and len(raw) != len(source.inputs):
        raise InputError(f"There are {len(source.inputs)} inputs but {len(raw)} raw_input_contents.")
    for index, tensor in enumerate(source.inputs):
        name, is_bool = tensor.name, tensor.datatype == "BOOL"
        if name not in INPUTS:
            raise InputError(f"The input {quoted(name)} is not supported; these are: {', '.join(INPUTS)}.")
        if name in inputs:
            raise InputError(f"The input {name} is given twice.")
        if tensor.datatype != INPUTS[name]:
            raise InputError(f"The input {name} must be {INPUTS[name]}, not {quoted(tensor.datatype)}.")
        elements: Any = tensor.contents.bool_contents if is_bool else tensor.contents.bytes_contents
        if raw:
            elements = map(bool, raw[index]) if is_bool else _strings(raw[index], name)
        least, most = (0, most_images) if name == "image" else (1, 1)
        inputs[name] = [element for _, element in zip(range(most + 1), elements, strict=False)]
        if not least <= len(inputs[name]) <= most:
            raise InputError(f"The input {name} must have {'one element' if least else f'at most {most} elements'}.")
    return inputs


def _strings(raw: bytes, name: str) -> Iterator[bytes]:
    """Each element follows its length."""
    end = 0
    while end < len(raw):
        start = end + UINT32.size
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise InputError(f"The raw contents of the input {name} are cut short.")
        yield raw[start:end]


def _parameters(source: kserve.ModelInferRequest, tensor: bytes | None) -> Parameters:
    kinds = {name: each.WhichOneof("value") for name, each in source.parameters.items()}
    own = {name: kind for name, kind in kinds.items() if kind and not name.startswith("triton_")}
    values = {name: getattr(source.parameters[name], kind) for name, kind in own.items()}
    if tensor is None:
        return Parameters.read(values, "parameters")
    if len(tensor) > PARAMETER_BYTES:
        raise InputError(f"sampling_parameters is longer than the limit of {PARAMETER_BYTES} bytes.")
    count_json_values(tensor, PARAMETER_FIELDS)
    parameters = Parameters.read(tensor, "sampling_parameters")
    if parameters.priority is None:  # Triton's clients send it as a parameter of the request.
        parameters.priority = Parameters.read({"priority": values.get("priority")}, "parameters").priority
    return parameters


def _decoded(text: bytes) -> Iterator[bytes]:
    rest = b""
    try:
        for start in range(0, len(text), SLICE_BYTES):
            digits = rest + text[start : start + SLICE_BYTES].translate(None, string.whitespace.encode())
            whole = len(digits) - len(digits) % 4
            rest = digits[whole:]
            yield base64.b64decode(digits[:whole], validate=True)
        yield base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True)
    except binascii.Error:
        raise InputError("The input image is not valid base64.") from None
