"""One `run_<command>` function for each command. Each returns the exit code.

Imports are deferred, so that a command loads only the libraries that it needs, and invalid
arguments are reported before the slow imports.
"""

import json
import re
from argparse import Namespace
from datetime import datetime
from pathlib import Path

from logitlab.cli.terminal import format_table, print_stderr, print_stdout


def run_train(arguments: list[str], preset: str | None = None) -> int:
    from logitlab.config.compose import compose_command_line

    request = compose_command_line(arguments, preset)

    from logitlab.cli.display import TerminalCallback
    from logitlab.workflows import train as train_workflow

    with TerminalCallback() as callback:
        results = train_workflow.run_training(request, callback)
    return 0 if all(result.published_model for result in results) else 1


def run_inspect(options: Namespace) -> int:
    from logitlab.config.compose import compose_command_line

    config = compose_command_line([options.file, *options.settings]).trials[0].config

    from logitlab.analysis.findings import collect_table_findings
    from logitlab.data.table import read_table
    from logitlab.report.training_summary import (
        build_column_table,
        describe_dropped_columns,
        describe_table,
    )
    from logitlab.training.feature_columns import resolve_feature_columns
    from logitlab.training.plan import PreparationSettings, build_encoding, split_and_screen_table

    unscreened_table = read_table(config.dataset, config.split.group, config.split.time)
    settings = PreparationSettings.from_config(config)
    screening, split = split_and_screen_table(unscreened_table, settings)
    table = screening.table
    encoding = build_encoding(resolve_feature_columns(config, table), table)
    findings = collect_table_findings(screening, split, encoding)
    notes = [*table.notes, *split.notes, *map(str, findings)]
    if options.json:
        summary = {
            "rows": sum(table.class_counts.values()),
            "target": table.target,
            "classes": table.class_counts,
            "columns": {name: column.kind for name, column in table.input_columns.items()},
            "notes": [*describe_dropped_columns(table), *notes],
        }
        print(json.dumps(summary))
        return 0
    column_table = build_column_table(table, includes_examples=True)
    print_stdout(f"{describe_table(table)}\n\n{format_table(*column_table)}")
    if notes:
        print_stdout("\n" + "\n".join(notes))
    return 0


def _parse_settings(arguments: list[str]) -> dict[str, str]:
    """Parse `KEY=VALUE` arguments."""
    settings = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        settings[key] = value
    return settings


def _parse_output_path(argument: str | None) -> Path | None:
    return Path(argument).expanduser() if argument else None


def run_predict(options: Namespace) -> int:
    from logitlab.config.validation import parse_read_options
    from logitlab.io.output import write_frames
    from logitlab.prediction.predict import BatchPredictor, ExplanationOptions
    from logitlab.tracking.locate import load_model_directory, locate_model, validate_output_path

    read_options = parse_read_options("predict", _parse_settings(options.settings))
    input_path = Path(options.file).expanduser()
    output_path = _parse_output_path(options.output)
    with locate_model(options.model, print_stderr) as location:
        if output_path:
            validate_output_path(output_path, input_path, location.directory)
        model = load_model_directory(location.directory)
        predictor = BatchPredictor(
            model, input_path, read_options, options.keep, includes_raw_values=True
        )
    if location.is_alias:
        version = location.version_number
        print_stderr(f"{options.model} is version {version}: {location.name}/{version}.")

    should_explain = options.explain or options.reasons_for is not None
    reason_count = options.reasons if should_explain else 0
    explanation_options = ExplanationOptions(reason_count, options.reasons_for)
    write_frames(predictor.iter_output_frames(explanation_options, options.strict), output_path)

    for note in (*predictor.notes, *predictor.shift_messages):
        print_stderr(note)
    # Unless the predictions went to a regular file, they may be on standard output.
    print_metrics = print_stdout if output_path and output_path.is_file() else print_stderr
    for line in predictor.running_metrics.format_summary(predictor.label_reader):
        print_metrics(line)
    return 0


def _is_setting(argument: str) -> bool:
    """Return whether `argument` is `KEY=VALUE`, and not a path that contains `=`."""
    return bool(re.match(r"[a-z_.]+=", argument)) and not Path(argument).exists()


def run_evaluate(options: Namespace) -> int:
    from logitlab.cli.evaluation import print_evaluation
    from logitlab.report import evaluation_summary
    from logitlab.workflows import evaluate as evaluate_workflow

    settings = [argument for argument in options.positionals if _is_setting(argument)]
    operands = [argument for argument in options.positionals if argument not in settings]
    *model_references, input_file = operands or [""]
    input_path = Path(input_file).expanduser()
    output_path = _parse_output_path(options.output)
    result = evaluate_workflow.run_evaluation(
        model_references,
        input_path,
        _parse_settings(settings),
        options.by,
        output_path,
        print_stderr,
    )

    for note in evaluation_summary.list_notes(result.evaluation):
        print_stderr(note)
    link_lines = [f"Report:   {output_path}"] if output_path else []
    link_lines += [f"Run:      {url}" for url in result.run_urls]
    if options.json:
        document = evaluation_summary.serialize_evaluation(result.evaluation)
        print(json.dumps(document, allow_nan=False))
        for line in link_lines:
            print_stderr(line)
    else:
        print_evaluation(result.evaluation)
        if link_lines:
            print_stdout("\n" + "\n".join(link_lines))
    return 0


def run_models(options: Namespace) -> int:
    from logitlab.tracking import registry
    from logitlab.tracking.store import open_store, translate_store_errors

    rows = []
    with translate_store_errors():
        store = open_store()
        if options.name:
            models = [registry.require_registered_model(store, options.name)]
        else:
            models = registry.list_registered_models(store)
        for model in models:
            for version in registry.list_versions(store, model.name):
                is_champion = int(version.version) == registry.get_champion_number(model)
                creation_time = datetime.fromtimestamp(version.creation_timestamp / 1000)
                row = _format_version_summary(registry.get_version_summary(store, version))
                row |= {
                    "name": model.name,
                    "version": version.version,
                    "": "champion" if is_champion else "",
                    "created": f"{creation_time:%F %H:%M}",
                }
                rows.append(row)
    if not rows:
        print_stdout(f"No models in {store.display_location} yet.")
        return 0
    column_order = ["name", "version", "", "table", "rows", "positive", "threshold"]
    column_order += [*registry.TAGGED_METRICS, "created"]
    present_columns = set().union(*rows)
    header = [name for name in dict.fromkeys(column_order) if name in present_columns]
    print_stdout(format_table(header, [_select_fields(row, header) for row in rows]))
    return 0


def _select_fields(row: dict[str, str], names: list[str]) -> list[str]:
    return [row.get(name, "") for name in names]


def _format_version_summary(summary: dict[str, str]) -> dict[str, str]:
    """Format the fields of a version that `models` lists.

    The metrics are `val_loss`, and those of the test rows, else the validation rows, else the
    training rows.
    """
    prefix = next((prefix for prefix in ("test_", "val_") if f"{prefix}loss" in summary), "")
    metric_names = ["val_loss", f"{prefix}loss", f"{prefix}accuracy", f"{prefix}roc_auc"]
    format_specs = {"rows": ",.0f", "threshold": ".3g"} | dict.fromkeys(metric_names, ".4f")
    numeric_fields = {
        key: format(float(summary[key]), format_spec)
        for key, format_spec in format_specs.items()
        if key in summary
    }
    text_fields = {key: summary[key] for key in ("table", "positive") if key in summary}
    return numeric_fields | text_fields


def run_promote(options: Namespace) -> int:
    from logitlab.tracking import registry
    from logitlab.tracking.references import format_promote_command
    from logitlab.tracking.store import open_store, translate_store_errors

    name = options.name
    with translate_store_errors():
        version = registry.promote_version(open_store(writable=True), name, options.version)
    if options.version == registry.AUTO_PROMOTION:
        print_stdout(f"Version {version} is the champion of {name} until a better one is trained.")
        return 0
    resume_command = format_promote_command(name, registry.AUTO_PROMOTION)
    print_stdout(f"Version {version} is now the champion of {name}.")
    print_stdout(
        f"It is pinned until you promote another, or resume the promotion rules: {resume_command}"
    )
    return 0


def run_export(options: Namespace) -> int:
    from logitlab.export.dispatch import export_model

    usage_hint = export_model(
        options.model, options.output, options.dialect, options.table, options.typed, print_stderr
    )
    print_stdout(f"Wrote {options.output}. {usage_hint}")
    return 0


def run_ui(options: Namespace) -> int:
    from logitlab.tracking.store import translate_store_errors
    from logitlab.tracking.ui import serve_ui

    with translate_store_errors():
        return serve_ui(options.port, lambda url: print_stdout(f"Open {url}"))
