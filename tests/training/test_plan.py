import sys

import pytest
from support import (
    NEWTON_SETTINGS,
    make_config,
    make_customers,
    refit_locally,
    run_process,
    save_csv,
    train_model,
)

TRAINING_SCRIPT = """
import sys

sys.modules |= dict.fromkeys(["hydra", "omegaconf", "mlflow"])  # importing these now fails

from logitlab.config.schema import Config, Trial
from logitlab.training.untracked import train_untracked_model

trial = Trial("", Config.model_validate_json(sys.argv[1]))
print(train_untracked_model([trial], None).model.intercept[0])
"""


@pytest.mark.slow
def test_training_from_a_file_needs_neither_hydra_nor_mlflow():
    path = save_csv(make_customers())
    config_json = make_config(NEWTON_SETTINGS | {"dataset.path": str(path)}).model_dump_json()
    process = run_process("-c", TRAINING_SCRIPT, config_json, command=[sys.executable])
    assert process.returncode == 0, process.stderr
    expected_intercept = refit_locally(train_model(path, NEWTON_SETTINGS)).model.intercept[0]
    assert float(process.stdout) == pytest.approx(expected_intercept)
