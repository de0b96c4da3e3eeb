"""`trainer check`."""

from trainer.cli.arguments import Arguments
from trainer.cli.importing import importing
from trainer.config.saved import to_yaml
from trainer.report.terminal import Terminal
from trainer.report.text import plain, table


def run_check(arguments: Arguments) -> int:
    config, notices = arguments.config()
    with importing():
        from trainer.engine.overview import facts
        from trainer.engine.recipes.rules import apply_recipe
        from trainer.engine.setup.build import build
        from trainer.engine.setup.prepare import load_data, with_every_default
        from trainer.engine.setup.range_test import settle_rate
        from trainer.runner.choices import choose
        from trainer.runner.group import Group
        from trainer.runner.runner import Runner

    terminal = Terminal()
    for text in notices:
        terminal.notice(text)
    runner = Runner(choose(config.runner), Group())
    with terminal, runner.tuned():
        config = with_every_default(config)
        data = load_data(config, terminal)
        config, _ = apply_recipe(config, data)
        state = build(settle_rate(config, data, runner.choices, terminal.notice), data, runner, terminal)

    terminal.console.print(plain(to_yaml(state.config)), soft_wrap=True)
    terminal.show_facts(facts(state), data.details)
    layers = table("layer", "type", "output", "parameters", right=1)
    for layer in state.dry_run.layers:
        layers.add_row(*map(plain, (layer.name, layer.kind, layer.output, f"{layer.parameters:,}")))
    verdict = "A trial batch went forward and backward. This config is ready to train."
    terminal.console.print(layers, "", verdict, sep="\n")
    return 0
