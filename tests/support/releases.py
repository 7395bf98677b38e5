"""Unpacks the archives in released/. The corpora from which they were created must never change."""

import tarfile
import wave

import numpy as np

from support import ROOT, read_table


def unpack_release(version, directory):
    """Extracts an archive and generates its corpora. Rewrites paths from /stored to `directory`."""
    with tarfile.open(ROOT / f"tests/released/version{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    for path in directory.rglob("*"):
        if path.suffix in (".json", ".flags", ".csv"):
            path.write_text(path.read_text().replace("/stored", str(directory)))
    generate_corpus(directory / "corpus")
    generate_visit_corpus(directory / "visit_corpus")
    return directory


def list_submissions(release_directory, rows, modalities):
    """Returns the files of `generate_corpus` by modality, for each participant in `rows`."""
    return [
        {
            name: release_directory / f"corpus/{participant.removeprefix('p')}_{name}.wav"
            for name in modalities
        }
        for participant in rows["participant"]
    ]


def assert_stored_test_scores(evaluation_directory, run_directory):
    """Asserts that an evaluation scored exactly the run's test people, with the stored probabilities."""
    actual = read_table(evaluation_directory / "predictions.csv")
    expected = read_table(run_directory / "predictions.csv").query("split == 'test'")
    assert actual["participant"].tolist() == expected["participant"].tolist()
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-4)


def generate_corpus(directory):
    directory.mkdir(parents=True)
    lines = ["path,participant,modality,asthma,age,sex"]
    for person in range(20):
        label, rate = person % 2, 22_050 if person % 3 else 16_000
        for modality_index, modality in enumerate(["speech", "cough"]):
            rng = np.random.RandomState(2 * person + modality_index)
            time = np.arange(int(rng.uniform(0.4, 1.1) * rate)) / rate
            tone = np.sin(2 * np.pi * rng.uniform(300, 700) * (1 + label) * time) * np.sin(9 * time)
            samples = 6000 * tone + rng.normal(0, 500, len(time))
            with wave.open(str(directory / f"{person}_{modality}.wav"), "wb") as file:
                file.setparams((1, 2, rate, 0, "NONE", ""))
                file.writeframes(samples.round().astype("<i2").tobytes())
            label_and_traits = f"{label},{20 + 3 * person},{'fm'[person // 2 % 2]}"
            lines.append(f"{person}_{modality}.wav,p{person},{modality},{label_and_traits}")
    (directory / "manifest.csv").write_text("\n".join(lines) + "\n")


def generate_visit_corpus(directory):
    """Writes 36 people with three visits each, and a label for every task by person and by visit."""
    directory.mkdir(parents=True)
    by_person = ["path,participant,submission,site,age,sex,asthma,fev1,diagnosis"]
    by_visit = ["path,participant,date,age,sex,flare_up,peak_flow,state"]
    for person in range(36):
        rng = np.random.RandomState(1000 + person)
        class_index = person % 3
        asthma, fev1 = int(class_index == 0), round(2 + class_index + rng.normal(0, 0.3), 2)
        site = "north" if rng.rand() < 0.2 + 0.6 * asthma else "south"
        traits = f"{20 + person * 7 % 50},{'fm'[person // 3 % 2]}"
        for visit in range(3):
            state_index = (person // 3 + visit) % 3
            time = np.arange(int(rng.uniform(0.5, 1.0) * 16_000)) / 16_000
            pitches_hz = rng.normal([400 + 150 * class_index, 1500 + 400 * state_index], [90, 200])
            tones = np.sin(2 * np.pi * pitches_hz[:, None] * time).sum(axis=0) * np.sin(9 * time)
            path = f"{person}_{visit}.wav"
            with wave.open(str(directory / path), "wb") as file:
                file.setparams((1, 2, 16_000, 0, "NONE", ""))
                file.writeframes(
                    (4000 * tones + rng.normal(0, 500, len(time))).round().astype("<i2").tobytes()
                )
            diagnosis = ("asthma", "copd", "healthy")[class_index]
            by_person.append(f"{path},p{person},{visit + 1},{site},{traits},{asthma},{fev1},{diagnosis}")
            peak_flow = round(300 + 60 * state_index + rng.normal(0, 20))
            visit_labels = f"{int(state_index == 0)},{peak_flow},{('poor', 'fair', 'good')[state_index]}"
            by_visit.append(
                f"{path},p{person},2024-0{visit + 1}-{1 + person % 28:02},{traits},{visit_labels}"
            )
    (directory / "people.csv").write_text("\n".join(by_person) + "\n")
    (directory / "visits.csv").write_text("\n".join(by_visit) + "\n")
