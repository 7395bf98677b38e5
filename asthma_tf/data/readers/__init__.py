"""Detects the format of the corpus at --data, and calls its reader."""

import dataclasses
from pathlib import Path

from asthma_tf.config.table_options import DEFAULT_OPTIONS, TableOptions
from asthma_tf.data.corpus import Corpus
from asthma_tf.data.readers import coswara, covid19_sounds, kauh, manifest, uk_covid
from asthma_tf.errors import DataError

_READERS = (coswara, uk_covid, covid19_sounds, kauh)
# Extracting a download often adds one or two directory levels.
_GLOB_PREFIXES = ("", "*/", "*/*/")


def read_corpus(
    data: str | None,
    cache_dir: Path,
    default_modality: str = "speech",
    options: TableOptions = DEFAULT_OPTIONS,
) -> Corpus:
    if data is None:
        from asthma_tf.data.readers import demo  # SciPy's filters take a second to import

        return dataclasses.replace(
            manifest.read_manifest(demo.get_manifest_path(cache_dir), options=options), kind="demo"
        )
    path = Path(data)
    if path.is_file():
        if not any(path.match(reader.MARKER) for reader in _READERS):
            return manifest.read_manifest(path, default_modality, options)
        path = path.parent
    if not path.is_dir():
        raise DataError(f"--data: {path} does not exist.")

    for prefix in _GLOB_PREFIXES:
        matches = {file.parent: reader for reader in _READERS for file in path.glob(prefix + reader.MARKER)}
        if len(matches) > 1:
            directories = ", ".join(sorted(map(str, matches)))
            raise DataError(f"{path} holds several corpora: {directories}. Set --data to one of them.")
        for directory, reader in matches.items():
            corpus: Corpus = reader.read_corpus(directory, cache_dir)
            if corpus.recordings.empty:
                raise DataError(f"{directory} holds the tables of {corpus.kind}, but none of its audio.")
            if options.columns:
                raise DataError(
                    f"--columns applies to a manifest, and {directory} holds {corpus.kind}. Remove it."
                )
            return dataclasses.replace(corpus, options=options)
    tables = [file for file in path.iterdir() if _is_table(file)]
    if len(tables) == 1:
        return manifest.read_manifest(tables[0], default_modality, options)
    raise DataError(
        f"{path} is not Coswara, KAUH, COVID-19 Sounds or UK COVID-19 Vocal Audio. For your own recordings, "
        "point --data at a table with the columns path, participant and asthma."
    )


def _is_table(file: Path) -> bool:
    """Excludes the sidecar files of macOS (`._name`) and the lock files of Excel (`~$name`)."""
    return file.suffix.lower() in manifest.SUFFIXES and not file.name.startswith((".", "~$"))
