"""This module defines the settings of each command.

A setting comes from its flag, or else from its TOKENWELL_* variable, or else from the `.env` file.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from server.env_file import read_dotenv
from server.environment import read_variables
from worker.api import (
    DEFAULT_CALIBRATION_TOKENS,
    DEFAULT_HEAD_BITS,
    INT8_BITS,
    NF4_BITS,
    TokenCount,
    WorkerOptions,
    byte_size_validator,
)

# A size is a number of bytes, which may be written with a unit, as in 8MB.
ByteSize = Annotated[PositiveInt, byte_size_validator(16)]


def _check_head_bits(bits: int) -> int:
    if bits not in (4, 5, 8):
        raise ValueError("it must be 4, 5 or 8")
    return bits


def _split_at_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


class Settings(BaseSettings, WorkerOptions):
    """These are the settings of `tokenwell serve`: the worker's options, and the server's own."""

    model_config = SettingsConfigDict(str_strip_whitespace=True)

    more_models: Annotated[list[str], BeforeValidator(_split_at_commas)] = Field(
        [], description="Further models to serve, with commas, such as an embedder."
    )
    models_config: Path | None = Field(
        None, description="TOML file that gives each of several models its own name and flags."
    )
    calibrate: bool = Field(
        False, description="Serve in int4 with calibrated rounding. The first start takes long."
    )
    bits: float = Field(
        NF4_BITS,
        ge=NF4_BITS,
        lt=INT8_BITS,
        description="Average bits of a calibrated weight. Extra bits go where they matter most.",
    )
    head_bits: Annotated[int, AfterValidator(_check_head_bits)] = Field(
        DEFAULT_HEAD_BITS, description="Bits of a calibrated lm_head: 4, 5 or 8."
    )
    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(10000, ge=0, le=65535, description="Port to listen on; 0 for any free one.")
    served_model_name: str | None = Field(
        None, description="The model's name on /v1. If set, other names get 404."
    )
    api_key: SecretStr | None = Field(None, description="Bearer token that requests must carry.")
    cors_origins: str = Field("", description="Web origins that may call the server, with commas.")
    max_body_size: ByteSize = Field(8_000_000, description="Largest request body.")
    max_json_depth: PositiveInt = Field(64, le=200, description="Deepest nesting in a body.")
    max_json_values: PositiveInt = Field(
        1_050_000, description="Most values in a body; a list, object or key counts as five."
    )
    max_messages: PositiveInt = Field(10_000, description="Most messages in a conversation.")
    max_tokenize_size: ByteSize = Field(1_000_000, description="Most text for /tokenize.")
    max_reply_tokens: TokenCount = Field(
        1_000_000, ge=1, description="Most tokens in an unstreamed reply, with their alternatives."
    )
    max_sequences: PositiveInt = Field(256, description="Most of n times prompts in a request.")
    max_inputs: PositiveInt = Field(2048, description="Most texts to embed or rerank in a request.")
    max_stop_strings: PositiveInt = Field(64, description="Most stop strings in a request.")
    max_stop_length: PositiveInt = Field(1024, description="Most characters in a stop string.")
    max_schema_size: ByteSize = Field(256_000, description="Largest output format, or tools.")
    client_timeout: PositiveFloat = Field(
        60, description="Seconds allowed for an upload, and for a reader to take what is sent."
    )
    keep_alive: PositiveInt = Field(75, description="Seconds that an idle connection stays open.")
    max_stream_delay: float = Field(
        0.04, ge=0, le=1, description="Seconds that a fast stream's token may wait for the next."
    )
    step_timeout: PositiveFloat = Field(300, description="Seconds of one step that fail /health.")
    shutdown_grace: float = Field(25, ge=0, description="Seconds that streams get after SIGTERM.")
    log_format: Annotated[Literal["text", "json"], BeforeValidator(str.lower)] = Field(
        "text", description="text or json."
    )
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)
    ] = Field("info", description="debug, info, warning or error.")

    @field_validator("api_key")
    @classmethod
    def _check_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value()
        if not text or not text.isascii() or not text.isprintable():
            raise ValueError("it must be printable ASCII, and not empty")
        return key

    @field_validator("served_model_name")
    @classmethod
    def _check_no_adapter_has_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        for adapter in info.data.get("lora", ()):
            adapter_name = adapter.partition("=")[0]
            if adapter_name == name:
                raise ValueError("an adapter has that name too")
        return name

    @property
    def origins(self) -> list[str]:
        """Return --cors-origins as a list, in the form that browsers send."""
        origins = self.cors_origins.replace(",", " ").split()
        return [origin.rstrip("/").lower() for origin in origins]

    @property
    def model_name(self) -> str:
        """Return the name that responses and metrics give the model."""
        return self.served_model_name or self.model_path

    def worker_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `ModelWorker`."""
        return self.model_dump(include=set(WorkerOptions.model_fields))

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Replace pydantic's readers of the environment and of `.env` with our stricter ones."""
        names = {field.alias or name for name, field in cls.model_fields.items()}
        from_variables = {
            name: value for name, value in read_variables(os.environ).items() if name in names
        }
        still_unset = names - init_settings().keys() - from_variables.keys()
        from_file = read_dotenv(os.environ, ALL_SETTING_NAMES, still_unset)
        return init_settings, InitSettingsSource(cls, from_file | from_variables)


class CheckSettings(Settings):
    """These are the settings of `tokenwell check`."""

    as_json: bool = Field(False, alias="json", description="Print the report as JSON.")


class RaySettings(Settings):
    """These are the settings of `tokenwell ray`."""

    replicas: PositiveInt = Field(1, description="Ray replicas; the fewest, when autoscaling.")
    max_replicas: PositiveInt | None = Field(None, description="Autoscale up to this many.")
    target_requests: PositiveFloat | None = Field(
        None, description="Requests per replica that autoscaling aims at. Default: a full batch."
    )
    scale_down_delay: PositiveFloat = Field(
        600, description="Seconds of low load after which autoscaling takes a replica away."
    )
    gpus_per_replica: float | None = Field(
        None, ge=0, description="GPUs that each replica reserves. Default: its share, up to one."
    )
    cpus_per_replica: float = Field(1, ge=0, description="CPUs that each replica reserves.")
    ray_address: str | None = Field(None, description="Cluster to join. Default: start one here.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Where Ray gives all replicas' metrics. Default: any."
    )

    @field_validator("lora_dir")
    @classmethod
    def _refuse_lora_dir(cls, folder: Path | None) -> Path | None:
        if folder is not None:
            raise ValueError("a request would change the adapters of only one replica")
        return folder


class QuantizeSettings(Settings):
    """These are the settings of `tokenwell quantize`."""

    output: Path = Field(description="New folder for the quantized checkpoint.")
    calibration_file: Path | None = Field(
        None, description="Text to calibrate on. Default: the model writes its own."
    )
    calibration_tokens: TokenCount = Field(
        DEFAULT_CALIBRATION_TOKENS, ge=1024, description="How much text to calibrate on."
    )


class BatchSettings(Settings):
    """`tokenwell batch` takes the server's settings, an input file and an output file."""

    input: Path = Field(description="JSONL file of requests, in OpenAI's batch format.")
    output: Path = Field(description="JSONL file for the results. A run resumes where it ends.")
    max_pause: float = Field(
        60, gt=0, allow_inf_nan=False, description="Target seconds for a step."
    )


# One environment may serve every command, so a name that any of them knows is no mistake.
ALL_SETTING_NAMES = {
    *RaySettings.model_fields,
    *QuantizeSettings.model_fields,
    *BatchSettings.model_fields,
    "json",
}
