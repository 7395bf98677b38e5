import subprocess
import sys

from support import ENVIRONMENT


def test_checks_reports_and_input_validation_do_not_import_tensorflow():
    """An import before `runtime.load_tensorflow` would also skip the environment that it sets."""
    code = (
        "import sys\n"
        "from asthma_tf.evaluation import assessment\n"
        "from asthma_tf.report import html, study\n"
        "from asthma_tf.runs import evaluate, export, predict, train\n"
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0
