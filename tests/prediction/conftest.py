import contextlib
import shutil

import pytest
from support import save_csv

from logitlab.cli import main


@pytest.fixture(scope="session")
def create_store_template(tmp_path_factory, empty_store_path):
    """A function that trains the model `m` in a new directory, which tests then copy."""

    def create(frame, file_name):
        directory = tmp_path_factory.mktemp("trained")
        shutil.copy(empty_store_path, directory / "mlflow.db")
        with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch:
            # This runs before the function-scoped fixture that isolates a test from other stores.
            for name in ("TRACKING_URI", "REGISTRY_URI", "RUN_ID", "EXPERIMENT_NAME"):
                patch.delenv(f"MLFLOW_{name}", raising=False)
            save_csv(frame, file_name)
            settings = ["dataset.target=y", "registry.name=m", "optimizer=newton", "report=false"]
            assert main(["train", file_name, *settings]) == 0
        return directory

    return create
