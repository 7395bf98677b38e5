"""Parsing and validation of flags, from the command line and as Python keywords."""

import pytest

import asthma_tf
from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.flags import SETTINGS_FLAGS, parse_arguments
from asthma_tf.errors import SettingsError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ssl=rr --batching=mixed", "pairs recordings of one class"),
        ("--ssl=norm --batch_size=7", "even and at least 4"),
        ("--ssl=rr --batch_size=2", "even and at least 4"),
        ("--ssl=rr --freeze_encoder --head=paper", "nothing trainable"),
        ("--ssl_weight=0.2", "no effect without"),
        ("--data=x --width=0.5", "--weights=random"),
        ("--encoder=resnet --weights=x.ckpt", "no pretrained weights"),
        ("--learning_rate=nan", "above 0"),
        ("--prevalence=8", "between 0 and 1"),
        ("--data=x --head=paper --freeze_encoder --augment", "--augment has no effect"),
        ("--folds=1", "at least 2"),
        ("--data=", "expected a path that is not empty"),
        ("--batching=same-class", "one of mixed, same_class"),
        ("--head=paper --layers=all", "last layer only"),
        ("--data=x --epochs=100000 --patience=200", "only --head=paper stops early"),
        ("--data=x --freeze_encoder --epochs=20", "--epochs has no effect on a frozen probe"),
        ("--data=x --freeze_encoder --learning_rate=0.1", "--learning_rate has no effect on a frozen probe"),
        ("--head=paper --validation_folds=3", "has its own validation set"),
        ("--encoder=saved_model", "needs --weights"),
        ("--ssl=barlow --batch_size=2", "at least 4"),
    ],
)
def test_invalid_flags_are_rejected_with_reason(arguments, message):
    with pytest.raises(SettingsError, match=message):
        resolve_settings(parse_arguments(SETTINGS_FLAGS, arguments.split())[0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batching": "same-class"}, "one of mixed, same_class"),
        ({"epoch": 3}, "Is it epochs"),
        ({"epochs": 2.5}, "an integer"),
        ({"freeze_encoder": "maybe"}, "true or false"),
        ({"prevalence": 8}, "between 0 and 1"),
    ],
)
def test_keywords_are_validated_like_flags(keywords, message):
    with pytest.raises(SettingsError, match=message):
        asthma_tf.fit("manifest.csv", **keywords)


@pytest.mark.parametrize("arguments", [["--flagfile=flags/rr_0.2.flags"], ["--flagfile", "rr_0.2"]])
def test_paper_flag_files_resolve_from_any_directory(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert parse_arguments(SETTINGS_FLAGS, arguments)[0]["ssl_weight"] == 0.2


@pytest.mark.parametrize("head", ["probe", "paper"])
def test_learning_rate_flag_changes_no_other_setting(head):
    expected = resolve_settings({"data": "x", "head": head})
    assert resolve_settings({"data": "x", "head": head, "learning_rate": expected.learning_rate}) == expected


def test_pretrained_encoder_enables_preprocessing_by_default():
    settings = resolve_settings({"data": "x", "encoder": "whisper"})
    assert settings.augment
    assert settings.equalise
    assert settings.drop_pauses
