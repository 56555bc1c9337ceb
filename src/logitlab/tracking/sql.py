"""All SQL statements that logitlab runs on MLflow's tables. Any MLflow release may change those."""

# Selects (table, column, rowid, location) for each artifact location that logitlab manages.
# The managed runs are those in experiments that logitlab created, plus its runs in other
# experiments, which are identified by their tags or by the parameters of MLproject.
# An experiment is managed if logitlab created it, or if all of its runs are managed.
SELECT_MANAGED_PATHS = """
WITH created_experiments AS (
    SELECT experiment_id FROM experiments WHERE artifact_location GLOB '*/mlruns/files-????????'
), managed_runs AS (
    SELECT run_uuid FROM runs WHERE experiment_id IN created_experiments
    UNION SELECT run_uuid FROM tags WHERE key GLOB 'logitlab.*'
    UNION SELECT run_uuid FROM params WHERE key IN ('caller', 'overrides')
        GROUP BY run_uuid HAVING count(*) = 2
)
SELECT 'experiments', 'artifact_location', rowid, artifact_location FROM experiments
    WHERE experiment_id IN created_experiments OR experiment_id IN (
        SELECT experiment_id FROM runs GROUP BY experiment_id HAVING min(run_uuid IN managed_runs))
UNION ALL SELECT 'runs', 'artifact_uri', rowid, artifact_uri FROM runs
    WHERE run_uuid IN managed_runs
UNION ALL SELECT 'logged_models', 'artifact_location', rowid, artifact_location FROM logged_models
    WHERE source_run_id IN managed_runs OR experiment_id IN created_experiments
UNION ALL SELECT 'model_versions', 'storage_location', rowid, storage_location FROM model_versions
    WHERE run_id IN managed_runs
UNION ALL SELECT 'model_versions', 'source', rowid, source FROM model_versions
    WHERE run_id IN managed_runs
"""
UPDATE_PATH = "UPDATE {table} SET {column} = ? WHERE rowid = ?"

SELECT_MODEL_BY_NAME = "SELECT 1 FROM registered_models WHERE name = ?"

# Both select (location, version number). Parameters: the model name, then the number or the alias.
SELECT_VERSION_BY_NUMBER = """
SELECT storage_location, version FROM model_versions
    WHERE name = ? AND version = ? AND current_stage != 'Deleted_Internal'
"""
SELECT_VERSION_BY_ALIAS = """
SELECT storage_location, version FROM model_versions JOIN registered_model_aliases
    USING (name, version) WHERE name = ? AND alias = ? AND current_stage != 'Deleted_Internal'
"""
