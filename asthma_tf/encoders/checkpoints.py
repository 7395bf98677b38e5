"""Reads a checkpoint in the format of transformers, from a directory or from the Hugging Face Hub."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from asthma_tf.encoders import download
from asthma_tf.encoders.download import WeightsOrigin
from asthma_tf.errors import WeightsError

_HUGGING_FACE_ID_PATTERN = r"(\w[\w.-]*/[\w.-]+)(@.+)?"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_LICENCE_KEYS = ("license", "license_name", "license_link")  # in a model card's metadata
_LICENCE_FILES = {"apache-2.0": "Apache-2.0", "mit": "MIT"}  # by the Hub's identifier

type ArrayReader = Callable[[str], np.ndarray]  # checkpoint key -> float32 array
type NamedArrays = Iterator[tuple[str, np.ndarray]]  # by the names of `Encoder.stored_weights`


class _MissingSafetensorsError(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class HubCheckpoint:
    location: str  # a directory, ID or ID@REVISION

    def resolve_revision(self) -> str:
        """Returns ID@COMMIT, or a local path unchanged. The Hub's cache names directories by commit."""
        config_path = None if Path(self.location).exists() else self.find_file("config.json")
        model_id = self.location.partition("@")[0]
        return f"{model_id}@{config_path.parent.name}" if config_path else self.location

    def get_origin(self) -> WeightsOrigin:
        if Path(self.location).is_dir():
            return WeightsOrigin.from_files(self._find_tensor_files())
        model_id, _, commit = self.resolve_revision().partition("@")
        return WeightsOrigin(source=f"https://huggingface.co/{model_id}", revision=commit)

    def read_config(self) -> dict[str, Any]:
        if Path(self.location).is_file():
            raise ValueError("the path is a file, and --weights takes the directory with config.json")
        config = json.loads(self._require_file("config.json").read_bytes())
        return config if isinstance(config, dict) else {}

    def read_feature_extractor_config(self) -> dict[str, Any]:
        """Searches the files in the order of transformers' `get_feature_extractor_dict`."""
        path = self._find_optional_file("processor_config.json")
        processor = json.loads(path.read_bytes()) if path else {}
        if (config := processor.get("feature_extractor", processor.get("audio_processor"))) is not None:
            return dict(config)
        if not (path := self.find_file("preprocessor_config.json")):
            raise ValueError(
                "the checkpoint has no preprocessor_config.json, so whether the model expects normalised "
                "samples is unknown. Copy that file from the original model, or write "
                '{"do_normalize": true} or false in it'
            )
        return dict(json.loads(path.read_bytes()))

    def read_licence_notice(self) -> str:
        """Returns the licence that the model card states, with any licence file or else its standard text."""
        from huggingface_hub import repocard

        card: dict[str, Any] = {}
        if card_path := self._find_optional_file("README.md"):
            with contextlib.suppress(ValueError, repocard.yaml.YAMLError):  # the licence is then unknown
                card = repocard.metadata_load(card_path) or {}
        licence = ", ".join(str(card[key]) for key in _LICENCE_KEYS if card.get(key))
        statement = "These weights have no model card that states a licence."
        if licence:
            statement = f"The model card of these weights states the licence {licence}."
        # Apache's text is the same for every work, whereas other licences name a copyright holder.
        if licence != "apache-2.0" and (licence_path := self._find_optional_file("LICENSE")):
            return f"{statement}\n\n{licence_path.read_text(encoding='utf-8', errors='replace')}"
        if licence in _LICENCE_FILES:
            return download.format_licence_notice(statement, _LICENCE_FILES[licence])
        advice = "Read its terms" if licence else "Their licence is unknown. Find it"
        return f"{statement} {advice} before you use or share this model.\n"

    @contextlib.contextmanager
    def open_arrays(self, prefix: str) -> Iterator[ArrayReader]:
        """Yields a lazy reader. It ignores `prefix`, which starts the keys of a model that has a head."""
        with contextlib.ExitStack() as stack:
            entries: dict[str, tuple[safetensors.safe_open, str]] = {}
            for path in self._find_tensor_files():
                file = stack.enter_context(safetensors.safe_open(path, "numpy"))
                entries |= {_normalise_key(key, prefix): (file, key) for key in file.keys()}  # noqa: SIM118

            def read_array(key: str) -> np.ndarray:
                if key not in entries:
                    raise ValueError(f"the checkpoint has no tensor {key}")
                file, stored_key = entries[key]
                return file.get_tensor(stored_key).astype(np.float32, copy=False)

            yield read_array

    def find_file(self, name: str) -> Path | None:
        directory = Path(self.location)
        if not directory.is_dir():
            return download.download_hugging_face_file(self.location, name)
        return directory / name if (directory / name).is_file() else None

    def _find_optional_file(self, name: str) -> Path | None:
        """Returns None if the Hub cannot be reached, so that a model in the cache also loads offline."""
        with contextlib.suppress(ConnectionError):
            return self.find_file(name)
        return None

    def _require_file(self, name: str) -> Path:
        if (path := self.find_file(name)) is None:
            raise ValueError(f"the checkpoint has no {name}")
        return path

    def _find_tensor_files(self) -> list[Path]:
        # The cached index is tried first, so that a cached sharded model needs no network access.
        index_path = download.find_cached_hugging_face_file(self.location, _SHARD_INDEX_FILE)
        if not index_path and (unsharded_path := self.find_file("model.safetensors")):
            return [unsharded_path]
        if not (index_path := index_path or self.find_file(_SHARD_INDEX_FILE)):
            raise _MissingSafetensorsError("the checkpoint has no model.safetensors, the supported format")
        shard_by_key = json.loads(index_path.read_bytes()).get("weight_map", {})
        shards = {shard for key, shard in shard_by_key.items() if "decoder" not in key.split(".")}
        return [self._require_file(shard) for shard in sorted(shards)]


def read_config_sizes(config: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """Returns a size for each name in `keys`, which maps names to keys of `config`."""
    for key in keys.values():
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise ValueError(f"{key} in config.json is {config.get(key)}, and must be a positive integer")
    return {name: config[key] for name, key in keys.items()}


def read_dense_arrays(read_array: ArrayReader, name: str, key: str) -> NamedArrays:
    yield f"{name}.kernel", read_array(f"{key}.weight").T
    yield f"{name}.bias", read_array(f"{key}.bias")


def read_norm_arrays(read_array: ArrayReader, name: str, key: str) -> NamedArrays:
    yield f"{name}.scale", read_array(f"{key}.weight")
    yield f"{name}.bias", read_array(f"{key}.bias")


@contextlib.contextmanager
def translate_checkpoint_errors(location: str, title: str, default_model_id: str) -> Iterator[None]:
    """Converts a read error to a WeightsError with a remedy. `title` names the model family."""
    try:
        yield
    except _MissingSafetensorsError as error:
        model_id = location.partition("@")[0]
        raise WeightsError(
            f"Could not load {title} from {location}: {error}.\n"
            "Convert it on a machine with PyTorch and transformers, and pass --weights=converted:\n"
            f"  transformers.AutoModel.from_pretrained({model_id!r}).save_pretrained('converted')\n"
            f"  transformers.AutoFeatureExtractor.from_pretrained({model_id!r}).save_pretrained('converted')"
        ) from error
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        cause, model_id = download.summarise_error(error), default_model_id
        if not Path(location).exists():
            if match := re.fullmatch(_HUGGING_FACE_ID_PATTERN, location):
                cause, model_id = f"no such directory, and the Hugging Face request failed: {cause}", match[1]
            else:
                cause = f"no such directory, and not a Hugging Face id such as {model_id}."
        raise WeightsError(
            f"Could not load {title} from {location}: {cause}\n"
            f"To work offline, run `hf download {model_id} --include '*.json' --include '*.safetensors' "
            "--include README.md --local-dir model` on any machine, copy that "
            "directory here, and pass --weights=model."
        ) from error


def _normalise_key(key: str, prefix: str) -> str:
    """Removes `prefix`, and maps PyTorch's newer keys for weight normalisation to the older ones."""
    key = key.replace("parametrizations.weight.original0", "weight_g")
    return key.replace("parametrizations.weight.original1", "weight_v").removeprefix(prefix)
