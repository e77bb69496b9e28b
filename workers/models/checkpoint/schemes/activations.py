"""What the `activations` setting means for a checkpoint: what rows are rounded to before its quantized matrices."""

from typing import NamedTuple, Self

from moesaic.protos.errors import ConfigError
from moesaic.workers.models.checkpoint.schemes.scheme import Scheme


class Activations(NamedTuple):
    """The roundings that a checkpoint allows."""

    takes_fp8: bool = False
    takes_int8: bool = False
    prefers_int8: bool = False

    @classmethod
    def of(cls, scheme: Scheme) -> Self:
        return cls(scheme.is_fp8, any(not rule.form.floats for rule in scheme.rules), scheme.prefers_int8_rows)

    def check(self, setting: str, uses_gpus: bool) -> None:
        if setting == "fp8" and not self.takes_fp8:
            raise ConfigError("activations is fp8, which needs a checkpoint with FP8 weights")
        if setting == "int8" and not self.takes_int8:
            raise ConfigError("activations is int8, which needs a checkpoint with int4 or int8 weights")
        if setting == "int8" and uses_gpus:
            raise ConfigError("activations is int8, which only CPU workers have: leave it at auto for GPUs")

    def choose(self, setting: str, device: str, dtype: str) -> str:
        """The setting for one worker. It stays "auto" only where the choice depends on the kind of GPU."""
        if setting != "auto":
            return setting
        if device == "cuda":
            return "auto" if self.takes_fp8 else "model"
        return "int8" if self.prefers_int8 and dtype != "float32" else "model"
