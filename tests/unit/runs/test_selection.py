import numpy as np
import pandas as pd
from support.simulated_scores import simulate_visits

from asthma_tf.evaluation.evidence import ScoredExamples
from asthma_tf.metrics.units import Unit
from asthma_tf.runs import selection
from asthma_tf.tasks import BINARY


def build_validation_scores(logits):
    """Returns one trial's scores, for participants with alternating labels."""
    ids = np.arange(len(logits))
    rows = pd.DataFrame({"participant": ids, "unit_id": ids, "group_id": ids, "label": ids % 2})
    return [ScoredExamples(rows.assign(logit=logits))]


def test_selection_uses_only_people_common_to_all_variants():
    correct_logits = np.arange(200) % 2 * 2.0 - 1
    validations = {
        "small": build_validation_scores(np.append(-correct_logits[:2], correct_logits[2:30])),
        "large": build_validation_scores(np.append(correct_logits[:30], -correct_logits[30:])),
    }
    assert selection.choose_best_variant(validations, BINARY, Unit.PERSON) == "large"


def test_select_defaults_to_five_folds(stored_runs):
    flags = {"data": stored_runs / "corpus/manifest.csv", "weights": "random", "freeze_encoder": True}
    assert selection.add_selection_flags({"probe": flags}) == {"probe": flags | {"folds": 5}}


def simulate_validation_rows(state_effect):
    rows = simulate_visits(np.random.default_rng(0), state_effect=state_effect)
    rows = rows.assign(unit_id=rows.index, group_id=rows["participant"], fold=1, prediction=0)
    return BINARY.add_scores(rows)


def test_visit_study_selects_variant_by_within_person_au_roc():
    identity_rows, state_rows = simulate_validation_rows(0), simulate_validation_rows(0.3)
    state_rows["logit"] -= state_rows.groupby("participant")["logit"].transform("mean")
    validations = {"identity": [ScoredExamples(identity_rows)], "state": [ScoredExamples(state_rows)]}
    assert selection.choose_best_variant(validations, BINARY, Unit.VISIT) == "state"
