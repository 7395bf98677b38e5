"""All that depends on the kind of target: reading labels, loss, calibration, metrics and output columns."""

from collections.abc import Sequence

from asthma_tf.tasks.base import Task
from asthma_tf.tasks.binary import BinaryTask
from asthma_tf.tasks.multiclass import MulticlassTask
from asthma_tf.tasks.regression import RegressionTask

TASK_TYPES: dict[str, type[Task]] = {task.name: task for task in (BinaryTask, RegressionTask, MulticlassTask)}
BINARY = BinaryTask()


def create_task(name: str, classes: Sequence[str] = ()) -> Task:
    return TASK_TYPES[name](tuple(classes))
