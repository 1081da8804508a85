"""Reads a PEFT LoRA adapter's folder, and refuses whatever is more than plain LoRA."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16, in which adapters are often saved
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from despina.errors import SetupError, quoted
from despina.protocol.step import Floats

MAX_RANK = 1024
_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_USUAL_FOLDER = re.compile(
    r"(models?|checkpoints?|ckpts?|weights|data|out(puts?)?|runs?|saves|results)/.+"
    r"|.+/checkpoint-\d+"
)

#: Options that are applied here, that matter only in training, or that the tensors' names and
#: shapes already tell. Any other option must be off.
_UNDERSTOOD = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_dropout megatron_core peft_type peft_version
    qalora_group_size r rank_pattern revision runtime_config target_modules task_type
    use_rslora""".split()  # noqa: SIM905
)
#: The other ways to initialise also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class Factors(NamedTuple):
    """A module's update is `x @ down @ up`. The adapter's scaling is already in `up`."""

    down: Floats
    up: Floats


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path

    def refusal(self, problem: str) -> SetupError:
        return SetupError(f"The LoRA adapter {quoted(self.name)} in {self.folder} {problem}")

    def read(self, model_id: str) -> dict[str, Factors]:
        """The factors of each module, by the module's name in the checkpoint."""
        try:
            config = json.loads((self.folder / _CONFIG_FILE).read_bytes())
            tensors = load_file(self.folder / _WEIGHTS_FILE)
            self._check_options(config)
            self._check_base(config.get("base_model_name_or_path") or "", model_id)
            return {
                module: self._factors(module, pair, config)
                for module, pair in self._by_module(tensors).items()
            }
        except (OSError, SafetensorError, ValueError, TypeError, AttributeError, re.error) as error:
            raise self.refusal(
                f"cannot be read: {error}. Give the folder that PEFT's save_pretrained wrote, "
                f"with {_CONFIG_FILE} and {_WEIGHTS_FILE}."
            ) from error

    def _check_options(self, config: Mapping[str, Any]) -> None:
        allowed = {
            "peft_type": ("LORA",),
            "bias": ("none",),
            "init_lora_weights": _PLAIN_INITIALIZATIONS,
        }
        for option, value in config.items():
            is_off_limits = option in allowed and value not in allowed[option]
            if is_off_limits or (value and option not in _UNDERSTOOD):
                raise self.refusal(
                    f"sets {quoted(option)} to {quoted(str(value))}, which Despina does not "
                    "support. Merge it into the model with PEFT's merge_and_unload, and serve that."
                )

    def _check_base(self, base: str, model_id: str) -> None:
        """Only two hub ids can be told apart: a folder's name says nothing about its weights."""
        hub_ids = [re.fullmatch(r"\w[\w.-]*/([\w.-]+)", name) for name in (base, model_id)]
        if len({found[1].lower() for found in hub_ids if found}) > 1 and not self._is_folder(base):
            raise self.refusal(
                f"was trained on {quoted(base)}, not on {quoted(model_id)}. Serve that model, or "
                f"if the two are the same, correct base_model_name_or_path in {_CONFIG_FILE}. "
                "If it names a folder, begin it with ./ there."
            )

    def _is_folder(self, base: str) -> bool:
        """PEFT keeps the path as it was given in training, and `models/base` looks like a hub id.

        Training usually ran in a folder above the adapter, unless the adapter has been moved.
        """
        places = (self.folder, *self.folder.parents)
        return bool(_USUAL_FOLDER.fullmatch(base)) or any((p / base).is_dir() for p in places)

    def _by_module(self, tensors: Mapping[str, Any]) -> dict[str, dict[str, Floats]]:
        modules: dict[str, dict[str, Floats]] = {}
        for name, tensor in tensors.items():
            if not (found := _TENSOR_NAME.fullmatch(name)):
                raise self.refusal(
                    f"holds {quoted(name)}, which is no LoRA factor of a linear module. Merge it "
                    "into the model with PEFT's merge_and_unload, and serve that."
                )
            modules.setdefault(found["module"], {})[found["factor"]] = tensor.astype(np.float32)
        if not modules:
            raise self.refusal("holds no weights. Save it again.")
        return modules

    def _factors(self, module: str, pair: dict[str, Floats], config: Mapping[str, Any]) -> Factors:
        down, up = (pair.get(factor, np.empty(0, np.float32)).T for factor in "AB")
        if not (down.ndim == up.ndim == 2 and 0 < down.shape[1] == len(up) <= MAX_RANK):
            raise self.refusal(
                f"needs two factors of one rank, at most {MAX_RANK}, for {quoted(module)}. "
                "Save it again."
            )
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise self.refusal(f"has NaN or infinite weights for {quoted(module)}. Train it again.")
        alphas = (
            alpha
            for pattern, alpha in (config.get("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        alpha, rank = next(alphas, config.get("lora_alpha", 8)), len(up)
        scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return Factors(down, up * np.float32(scaling))


def adapter_files(folders: dict[str, str]) -> list[Path]:
    return [Path(each, name) for each in folders.values() for name in (_CONFIG_FILE, _WEIGHTS_FILE)]


def adapted_modules(folders: dict[str, str]) -> list[str]:
    """Those that any of the adapters changes, whatever model it is for."""
    adapters = (Adapter(name, Path(folder)) for name, folder in folders.items())
    return sorted({module for adapter in adapters for module in adapter.read(model_id="")})
