"""Downloads and caches weights from a URL, TF-Hub or Hugging Face, and records their origin.

The download libraries are imported lazily, since they are slow to load.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import socket
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from asthma_tf import console

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
# With a larger timeout, opening a connection can raise OverflowError.
_MAX_SELECT_TIMEOUT_SECONDS = 2**31 // 1000
_CHUNK_BYTES = 1 << 16
_LICENCE_DIRECTORY = Path(__file__).with_name("licences")


@dataclasses.dataclass(frozen=True)
class WeightsOrigin:
    source: str = ""  # a URL, or "local files"; empty for random weights or an unknown origin
    revision: str = ""  # a Hugging Face commit
    sha256: str = ""  # of the file; for several files, of their digests in path order
    depth: int | None = None  # the number of transformer blocks used
    notice: str = ""  # the text that the licence of the weights requires in every copy

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> WeightsOrigin:
        digests = [compute_sha256(path) for path in sorted(paths)]
        sha256 = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        return cls("local files", sha256=sha256)

    def format_description(self, include_version: bool = True) -> str:
        """Returns a sentence for reports, or an empty string if `source` is empty."""
        if not self.source:
            return ""
        version = f" (revision {self.revision})" if self.revision else f" (SHA-256 {self.sha256})"
        depth_clause = f", and the first {self.depth} transformer blocks were used" if self.depth else ""
        return (
            "The encoder's weights came from "
            f"{self.source}{version if include_version else ''}{depth_clause}."
        )


def download_url(url: str, directory: Path, expected_sha256: str | None = None) -> Path:
    """Returns the cached file. Raises OSError if the download fails, and ValueError on a digest mismatch."""
    path = get_cached_path(url, directory)
    if path.exists() and (expected_sha256 is None or compute_sha256(path) == expected_sha256):
        return path

    import pooch

    logger.info(f"Downloading {url}")
    pooch_logger = pooch.get_logger()
    was_disabled, pooch_logger.disabled = pooch_logger.disabled, True
    try:
        with _create_progress_bar() as bar:
            downloader = pooch.HTTPDownloader(_PoochProgressBar(bar), _CHUNK_BYTES, timeout=TIMEOUT_SECONDS)
            pooch.retrieve(url, expected_sha256, path.name, directory, downloader=downloader)
    finally:
        pooch_logger.disabled = was_disabled
    return path


def download_tf_hub_model(handle: str, directory: Path) -> Path:
    # This import loads a second copy of Keras, and warns about pkg_resources.
    with warnings.catch_warnings(action="ignore"):
        import tensorflow_hub as hub

    os.environ.setdefault("TFHUB_CACHE_DIR", str(directory))
    logger.info(f"Resolving {handle}")
    if sys.stderr.isatty():
        os.environ.setdefault("TFHUB_DOWNLOAD_PROGRESS", "1")
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT_SECONDS)  # TF-Hub's downloader sets no timeout
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return Path(hub.resolve(handle))
    finally:
        socket.setdefaulttimeout(previous_timeout)


def download_hugging_face_file(model: str, name: str) -> Path | None:
    """Returns the path of the file `name` in Hugging Face's cache, or None if `model` has no such file.

    Raises OSError if the download fails, and ValueError if `model` is neither ID nor ID@REVISION.
    """
    import huggingface_hub as hub
    from huggingface_hub.utils import httpx

    if cached_path := find_cached_hugging_face_file(model, name):
        return cached_path
    # The cache also records missing files. Such a file is requested again, since it may have been added.
    model, _, revision = model.partition("@")
    was_missing = hub.try_to_load_from_cache(model, name, revision=revision or None) is hub._CACHED_NO_EXIST
    if was_missing and hub.file_download.REGEX_COMMIT_HASH.match(revision):
        return None  # a commit never changes
    logger.info(f"Downloading {name} of {model}")
    hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_SELECT_TIMEOUT_SECONDS)
    try:
        download_file: Any = hub.hf_hub_download  # its stubs require `tqdm_class` to be a class
        return Path(download_file(model, name, revision=revision or None, tqdm_class=_create_progress_bar))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (httpx.HTTPError, OSError) as error:
        if was_missing:
            return None
        raise ConnectionError(error) from error
    except RuntimeError as error:  # from hf_xet, which downloads from another host
        raise ConnectionError(f"Set HF_HUB_DISABLE_XET=1 if a firewall blocks Xet. {error}") from error


def find_cached_hugging_face_file(model: str, name: str) -> Path | None:
    """Returns the cached file without network access, or None on a cache miss or if `model` is a path."""
    import huggingface_hub as hub

    if Path(model).exists():
        return None
    model, _, revision = model.partition("@")
    cached_path = hub.try_to_load_from_cache(model, name, revision=revision or None)
    return Path(cached_path) if isinstance(cached_path, str) else None


def get_download_directory(cache_dir: Path) -> Path:
    return cache_dir / "weights"


def get_cached_path(url: str, directory: Path) -> Path:
    return directory / hashlib.sha256(url.encode()).hexdigest()[:16]


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_licence_notice(attribution: str, licence: str) -> str:
    """Returns `attribution` followed by the text of licences/`licence`.txt."""
    return f"{attribution}\n\n{(_LICENCE_DIRECTORY / f'{licence}.txt').read_text(encoding='utf-8')}"


def summarise_error(error: Exception) -> str:
    """Returns the message of `error` on one line, truncated to 300 characters."""
    return " ".join(str(error).split())[:300]


def _create_progress_bar(total: int | None = None, **_style: Any) -> tqdm:
    bar = console.track_progress("Downloading", total=total)
    bar.unit_scale = True
    return bar


class _PoochProgressBar:
    """Adapts a tqdm bar for pooch, whose final `reset` would otherwise draw it even for a short download."""

    def __init__(self, bar: tqdm) -> None:
        self.bar = bar
        self.total = 0  # set by pooch
        self.close = self.reset = bar.close

    def update(self, byte_count: int) -> None:
        self.bar.total = self.total or None
        self.bar.update(byte_count)
