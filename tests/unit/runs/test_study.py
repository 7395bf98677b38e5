import pytest
from support import ROOT

from asthma_tf.config.defaults import resolve_settings
from asthma_tf.config.settings import VARIATIONS
from asthma_tf.runs import study

# The modality, encoder, batching, aux and ssl of each row of the paper's Table 2.
PAPER_ROWS = {
    **{name: (name, "vggish", "mixed", "none", "none") for name in ("speech", "breath", "cough")},
    **{name: ("speech", "vggish", "mixed", name, "none") for name in ("multitask", "gradient_reversal")},
    "resnet": ("speech", "resnet", "mixed", "none", "none"),
    "same_class": ("speech", "vggish", "same_class", "none", "none"),
    "same_class_multitask": ("speech", "vggish", "same_class", "multitask", "none"),
    "same_class_all3": ("speech,breath,cough", "vggish", "same_class", "none", "none"),
    "norm_0.1": ("speech", "vggish", "same_class", "none", "norm"),
    **dict.fromkeys(("rr_0.1", "rr_0.2"), ("speech", "vggish", "same_class", "none", "rr")),
}
PAPER_PROTOCOL = {
    "learning_rate": 1e-7,
    "head_learning_rate": 1e-7,
    "patience": 200,
    "crop_seconds": 0,
    "thin": "all",
    "complete_only": True,
    "head": "paper",
    "layers": "last",
    "unit": "recording",
    "folds": 0,
    "normalise_level": False,
    "augment": False,
    "equalise": False,
    "drop_pauses": False,
}


@pytest.fixture(scope="module")
def paper_settings():
    variants = study.load_variants(["paper"], {"data": "corpus"})
    return {name: resolve_settings(flags) for name, flags in variants.items()}


def test_flag_files_match_paper_rows(paper_settings):
    assert {path.stem for path in (ROOT / "flags").iterdir()} == set(study.PAPER_VARIANTS)
    actual = {
        name: (",".join(settings.modality), settings.encoder, settings.batching, settings.aux, settings.ssl)
        for name, settings in paper_settings.items()
    }
    assert actual == PAPER_ROWS
    assert [paper_settings[name].ssl_weight for name in ("norm_0.1", "rr_0.1", "rr_0.2")] == [0.1, 0.1, 0.2]


def test_flag_files_share_paper_protocol(paper_settings):
    for name, settings in paper_settings.items():
        assert {flag: getattr(settings, flag) for flag in PAPER_PROTOCOL} == PAPER_PROTOCOL, name


def test_paper_variant_without_data_uses_demo_schedule():
    actual, expected = resolve_settings(study.load_variants(["rr_0.1"], {})["rr_0.1"]), resolve_settings({})
    assert actual.width == expected.width
    assert actual.learning_rate == expected.learning_rate
    assert actual.patience == expected.patience


def test_vary_expands_every_variant():
    vary = VARIATIONS.parse(["ssl=rr,rr+barlow", "ssl_weight=1e+0"])
    expected = {
        f"a,ssl={ssl},ssl_weight=1e+0": {"seed": 3, "ssl": ssl, "ssl_weight": 1.0}
        for ssl in ("rr", "rr,barlow")
    }
    assert study.load_variants({"a": {"seed": 3}}, {}, vary) == expected
