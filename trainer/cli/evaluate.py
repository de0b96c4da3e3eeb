"""`trainer eval`."""

from trainer import disk
from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run, output_path, refuse_to_replace
from trainer.config.overrides import Override, escape
from trainer.report.terminal import Terminal, metrics_table
from trainer.store.folder import is_ensemble
from trainer.store.result import finite_or_null


def run_eval(arguments: Arguments) -> int:
    out = output_path(arguments, (".json",))
    if files := arguments.paths[1:]:
        arguments.overrides.append(Override("data.test_path", [escape(str(path)) for path in files]))
    with Terminal() as terminal:
        trained = load_run(arguments, terminal)
        from trainer.inference.scoring import score, use_recorded_precision

        is_one_run = not is_ensemble(arguments.paths[0])
        keys = [override.key for override in arguments.overrides]
        if "runner.precision" not in keys and is_one_run:
            use_recorded_precision(trained, arguments.paths[0])
        with trained.tuned():
            scores = score(trained, keys)
        heading = f"The checkpoint at step {scores.step:,}:" if is_one_run else "The ensemble:"
        terminal.console.print(heading, metrics_table(scores.metrics, scores.baseline, scores.baseline_name))
    if out:
        refuse_to_replace(out, [*(trained.config.data.test_path or ()), *(trained.config.data.path or ())])
        baseline = {f"baseline/{key.partition('/')[2]}": value for key, value in scores.baseline.items()}
        disk.write_json(out, finite_or_null({"step": scores.step, **scores.metrics, **baseline}))
    return 0
