"""Measure how many trials per second the recorder writes to the working directory's MLflow store.

One zoo trial is fitted, and its history is then logged as TRIAL_COUNT runs of a sweep.
`commands.py sweeps` runs this script in a temporary directory.
"""

import time

from logitlab.config.compose import compose_command_line
from logitlab.environment import apply_environment_defaults
from logitlab.tracking.recorder import record_command
from logitlab.training.executor import try_fit_trial
from logitlab.training.plan import plan_trials
from logitlab.training.run_records import build_command, start_trial_run

TRIAL_COUNT = 100


def main() -> None:
    trial_groups = plan_trials(compose_command_line([]).trials)
    (trial,) = trial_groups[0].trials
    fit_result = try_fit_trial(
        trial.data.design, trial.data.table.positive_index, trial.fit_settings, thread_count=1
    )
    command = build_command(trial_groups, "recorder throughput")
    with apply_environment_defaults(), record_command(command) as recorder:
        start_time = time.perf_counter()
        for _ in range(TRIAL_COUNT):
            run = start_trial_run(recorder, trial)
            for step, metrics in fit_result.history:
                run.log_metrics(metrics, step)
            recorder.finish_trial(run, None)
        seconds = time.perf_counter() - start_time
        print(f"the recorder alone: {TRIAL_COUNT / seconds:.0f} trials per second")
        recorder.close(True)


if __name__ == "__main__":
    main()
