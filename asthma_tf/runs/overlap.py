"""Records the people and audio used for training or validation, so that `evaluate` can exclude them."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from asthma_tf import storage
from asthma_tf.audio.fingerprint import decode_fingerprint, find_duplicates
from asthma_tf.data.cohort import AudioReader, Cohort
from asthma_tf.data.corpus import Corpus
from asthma_tf.data.participants import find_connected_components, normalise_ids
from asthma_tf.errors import RunError, SettingsError
from asthma_tf.runs import migration
from asthma_tf.runs.directory import RunDirectory
from asthma_tf.serving.metadata import METADATA_FILE, find_export

FORMAT_VERSION = 2
REJECTION_REASON = "seen_in_training"
_LOCAL_PEOPLE_FILE = "seen-{list_id}.json"


@dataclasses.dataclass(frozen=True)
class _SeenPeople:
    corpus_kind: str
    source: Path
    recordings: pd.DataFrame  # `person` (a normalised participant id) and `audio_id`
    fingerprints: list[np.ndarray]
    ids: dict[str, list[str]]  # the normalised values of each id column that linked participants


def write_seen_people(path: Path, cohort: Cohort, participants: Collection[str]) -> None:
    """Records the audio, in every modality, of `participants` and of the participants linked to them."""
    recordings = cohort.all_recordings
    is_seen = _expand_to_groups(recordings, recordings["participant"].isin(list(participants)))
    content = {
        "format_version": FORMAT_VERSION,
        "kind": cohort.corpus.kind,
        "source": str(cohort.corpus.source),
        "recordings": recordings.loc[is_seen, ["participant", "audio_id"]].dropna().to_numpy().tolist(),
        "fingerprints": recordings.loc[is_seen, "fingerprint"].dropna().tolist(),
        "ids": {name: sorted(set(keys[is_seen]) - {""}) for name, keys in cohort.ids.items()},
    }
    storage.write_json(path, content)


def write_local_people(model_directory: Path, cohort: Cohort) -> str:
    """Records the cohort of --calibrate_on. Returns the list's id, which the recalibrated export stores."""
    rows = cohort.recordings
    list_id = hashlib.sha256(rows[["participant", "audio_id"]].to_csv(index=False).encode()).hexdigest()[:16]
    path = model_directory / _LOCAL_PEOPLE_FILE.format(list_id=list_id)
    write_seen_people(path, cohort, set(rows["participant"]))
    return list_id


def find_seen_file(model_path: Path, same_corpus: bool | None) -> Path | None:
    """Returns the run's seen.json. A standalone export has none, and needs `same_corpus=False`."""
    export_path = find_export(model_path)
    # Either the export or one of its parents may be a symbolic link.
    for version_path in (export_path.absolute(), export_path.resolve()):
        run, metadata_file = RunDirectory(version_path.parent.parent), version_path / METADATA_FILE
        if run.seen_file.is_file() and _read_run_key(run.model_file) == _read_run_key(metadata_file):
            return run.seen_file
    if same_corpus is False:
        return None
    raise SettingsError(
        f"{export_path} is a bare export, outside its run directory, so its training people are unknown. "
        "Pass the run directory as --model, or --nosame_corpus if none of these people were in training."
    )


def exclude_seen_people(
    cohort: Cohort, model_path: Path, same_corpus: bool | None, read_audio: AudioReader
) -> tuple[Cohort, str]:
    """Calls `exclude_listed_people` for `model_path`: a run, its export directory or one version."""
    if (seen_file := find_seen_file(model_path, same_corpus)) is None:
        return cohort, (
            "This is a bare export, so it could not be checked whether the model was trained on these people "
            "or recordings. They are taken to be new, as --nosame_corpus says."
        )
    seen_files = [seen_file]
    if list_id := storage.read_json(find_export(model_path) / METADATA_FILE).get("local_people_id"):
        seen_files.append(seen_file.with_name(_LOCAL_PEOPLE_FILE.format(list_id=list_id)))
    return exclude_listed_people(seen_files, cohort, same_corpus, read_audio)


def exclude_listed_people(
    seen_files: Sequence[Path], cohort: Cohort, same_corpus: bool | None, read_audio: AudioReader
) -> tuple[Cohort, str]:
    """Returns `cohort` with the people in `seen_files` rejected, and a notice for the report."""
    warnings = []
    for path in seen_files:
        cohort, file_warnings = _reject_overlap(cohort, _read_seen_people(path, read_audio), same_corpus)
        warnings += file_warnings
    excluded_count = len(get_excluded_people(cohort))
    notice = f"Left out {excluded_count} people whom the model was trained or calibrated on."
    return cohort, " ".join([notice, *warnings])


def get_excluded_people(cohort: Cohort) -> list[str]:
    recordings = cohort.all_recordings
    return list(recordings.loc[recordings["rejection"] == REJECTION_REASON, "participant"].unique())


def _reject_overlap(cohort: Cohort, seen: _SeenPeople, same_corpus: bool | None) -> tuple[Cohort, list[str]]:
    """Rejects people with seen audio and, within the same corpus, seen ids. Also returns any warnings."""
    recordings = cohort.all_recordings
    is_usable = recordings["rejection"] == ""
    keys = recordings[["audio_id"]].assign(person=normalise_ids(recordings["participant"]))
    is_exact_copy = keys["audio_id"].isin(seen.recordings["audio_id"])
    has_seen_audio = _expand_to_groups(recordings, is_exact_copy | _match_fingerprints(recordings, seen))
    has_seen_id = keys["person"].isin(seen.recordings["person"])
    for name, ids in cohort.ids.items():
        has_seen_id |= ids.isin(seen.ids.get(name, []))
    has_seen_id = _expand_to_groups(recordings, has_seen_id)
    ambiguous_ids = list(recordings.loc[is_usable & has_seen_id & ~has_seen_audio, "participant"].unique())

    if same_corpus is None:
        same_corpus = _is_same_corpus(cohort.corpus, keys, seen)
    if same_corpus is None and ambiguous_ids:
        raise SettingsError(
            f"{len(ambiguous_ids)} people here, such as {ambiguous_ids[0]!r}, have an id that the model saw "
            f"in {seen.source}. If they are the same people, pass --same_corpus to exclude them. If the ids "
            "match by coincidence, pass --nosame_corpus."
        )
    warnings = []
    if not same_corpus and (count := len(ambiguous_ids)):
        warnings.append(
            f"{count} others have an id that the run's corpus has too, and were kept as new people."
        )
    if count := len(seen.recordings) - len(seen.fingerprints):
        warnings.append(
            f"{count} of the run's recordings are gone, so only exact copies of those could be found."
        )
    is_seen = has_seen_audio | has_seen_id if same_corpus else has_seen_audio
    rejections = recordings["rejection"].mask(is_usable & is_seen, REJECTION_REASON)
    return dataclasses.replace(cohort, all_recordings=recordings.assign(rejection=rejections)), warnings


def _read_run_key(metadata_file: Path) -> list[object]:
    """Returns the fields that are equal in every export of one run, even after it was extended."""
    try:
        content = json.loads(metadata_file.read_bytes())
        fields = [content[key] for key in ("people", "target", "modalities", "encoder")]
        return [*fields, content["training"]["seed"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise RunError(f"{metadata_file} is missing or corrupt. Restore it from a backup.") from error


def _read_seen_people(path: Path, read_audio: AudioReader) -> _SeenPeople:
    content = storage.read_versioned_json(path, FORMAT_VERSION)
    try:
        recordings = pd.DataFrame(content["recordings"], columns=["person", "audio_id"], dtype=str)
        recordings["person"] = normalise_ids(recordings["person"])
        content = migration.migrate_seen_people(content, path.parents[1], read_audio)
        fingerprints = [decode_fingerprint(text) for text in content["fingerprints"]]
        return _SeenPeople(content["kind"], Path(content["source"]), recordings, fingerprints, content["ids"])
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is corrupt, so the training people are unknown. Restore a backup.") from error


def _match_fingerprints(recordings: pd.DataFrame, seen: _SeenPeople) -> pd.Series:
    """Returns a mask of the recordings whose group is connected to seen audio by near-duplicates."""
    decoded = recordings[recordings["group_id"].notna()]
    # Node 0 represents all seen people, and node n + 1 the group n.
    nodes = np.concatenate([decoded["group_id"].to_numpy(int) + 1, np.zeros(len(seen.fingerprints), int)])
    fingerprints = [*map(decode_fingerprint, decoded["fingerprint"]), *seen.fingerprints]
    pairs = find_duplicates(fingerprints, nodes, list(map(decode_fingerprint, decoded["speed_variants"])))
    edges = nodes[np.array(pairs, int).reshape(-1, 2)]
    components = find_connected_components(nodes.max(initial=0) + 1, [edges])
    return recordings["group_id"].isin(np.flatnonzero(components[1:] == components[0]))


def _expand_to_groups(recordings: pd.DataFrame, mask: pd.Series) -> pd.Series:
    return mask | recordings["group_id"].isin(recordings.loc[mask, "group_id"].dropna())


def _is_same_corpus(corpus: Corpus, keys: pd.DataFrame, seen: _SeenPeople) -> bool | None:
    """Returns whether an id denotes the same person in `corpus` and `seen`, or None if that is unknown."""
    # The same audio under the same id means that the ids are shared.
    if not keys.dropna().astype(str).merge(seen.recordings).empty:
        return True
    kinds = {corpus.kind, seen.corpus_kind}
    if "demo" in kinds or "manifest" not in kinds:
        return len(kinds) == 1
    if len(kinds) == 1 and corpus.source.resolve().parent == seen.source.resolve().parent:
        return True
    return None
