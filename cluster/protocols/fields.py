"""JSON fields as other projects' clients send them. One that would change the answer is never ignored."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from shardline.cluster.gateway.errors import quoted
from shardline.models.errors import InputError
from shardline.protos import inference_pb2 as pb

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Neutral = dict[str, tuple[Any, ...]]


class Fields(BaseModel):
    """Numbers and booleans may come as strings, and null is the same as absent."""

    model_config = ConfigDict(extra="allow")

    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer."""
    neutral: ClassVar[Neutral] = {}
    """Fields that are not supported, each with the values at which it asks for nothing."""

    @classmethod
    def read(cls, source: bytes | dict[str, Any], name: str = "The request", within: str = "") -> Self:
        """An error is named by its place, which begins with `within`, or by `name` if it is about the whole."""
        try:
            return cls.model_validate_json(source) if isinstance(source, bytes) else cls.model_validate(source)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = within + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            reason = first["msg"].removeprefix("Value error, ")
            raise InputError(f"{place.removeprefix('.') or name}: {reason}.") from None

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.ignored and value not in self.neutral.get(name, ()):
                other = f" other than {self.neutral[name][0]!r}" if name in self.neutral else ""
                raise ValueError(f"{quoted(name)}{other} is not supported")
        return self


class SamplingFields(Fields):
    """Those that OpenAI and vLLM name as `Sampling` does, and the request's priority."""

    neutral: ClassVar[Neutral] = {
        "n": (1, "1"),
        "best_of": (1, "1"),
        "min_tokens": (0, "0"),
        "logit_bias": ({},),
        "stop_token_ids": ([],),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
    }

    max_tokens: Int32 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    stop: Annotated[list[str], Field(fail_fast=True)] | str | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    priority: Int64 | None = None

    def sampling(self, **overrides: Any) -> pb.Sampling:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields if name != "priority"}
        if isinstance(self.stop, str):
            values["stop"] = [self.stop]
        if self.top_k == -1:  # vLLM's word for all tokens.
            values["top_k"] = 0
        return pb.Sampling(**values | {name: value for name, value in overrides.items() if value is not None})
