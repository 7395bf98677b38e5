"""The flags of one run of each recipe and task, on the corpus of `generate_visit_corpus`."""

COMMON_FLAGS = {"encoder": "yamnet", "weights": "random", "width": 0.0625, "precision": "float32"}
RECIPE_FLAGS = {
    "probe": {"freeze_encoder": True, "folds": 2, "augment": True, "equalise": True, "drop_pauses": True},
    "fine_tune": {"head": "probe", "epochs": 1, "folds": 0},
    "paper": {"head": "paper", "epochs": 2, "folds": 0},
}
TASK_FLAGS = {
    "binary": {"target": "asthma"},
    "regression": {"target": "fev1", "task": "regression"},
    "classes": {"target": "diagnosis", "task": "classes"},
}
VISIT_TARGETS = {"binary": "flare_up", "regression": "peak_flow", "classes": "state"}
RUN_FLAGS = {
    f"{recipe}_{task}": RECIPE_FLAGS[recipe] | TASK_FLAGS[task] | {"data": "people.csv"}
    for recipe in RECIPE_FLAGS
    for task in TASK_FLAGS
} | {
    f"probe_{task}_by_visit": {"freeze_encoder": True, "folds": 2, "data": "visits.csv"}
    | {"task": task, "target": target, "unit": "visit"}
    for task, target in VISIT_TARGETS.items()
}
for name in ("fine_tune_binary", "paper_binary"):
    RUN_FLAGS[name] |= {"ssl": "rr"}
