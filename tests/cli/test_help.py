"""Help, and the hints for a command that is nearly right."""

import shlex

import pytest

from trainer.cli.arguments import Arguments
from trainer.cli.verbs import VERBS


def test_the_overview_names_every_verb_and_a_verb_s_help_its_keys(cli):
    overview = cli("--help").out
    assert all(f"\n  {name} " in overview for name in VERBS)
    for arguments in ("predict --help", "help predict", "predict run -h"):
        text = cli(arguments).out
        assert "temperature=" in text and "trainer predict runs/" in text and "trainer fit" not in text


@pytest.mark.parametrize("name", ["fit", "check"])
def test_the_examples_are_valid_configs(name):
    for example in VERBS[name].examples:
        config, _ = Arguments.parse(name, shlex.split(example)).config()
        assert config.train.epochs


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("train config=mnist", "Did you mean fit?"),
        ("predict run blobs.npz output=a.csv", "Did you mean out?"),
        ("report one other output=both.html", "Did you mean out?"),
        ("export run seed=1", "See `trainer export --help`"),
    ],
)
def test_a_near_miss_gets_a_hint(cli, arguments, hint):
    assert hint in cli.refused(arguments)
