"""From a config to its data: fill in the defaults, read the source, and apply the recipe."""

from dataclasses import replace
from typing import Any

from trainer.config.build import build, expect, parameters, with_defaults
from trainer.config.component import Component
from trainer.config.imports import expose_user_code, locate
from trainer.config.saved import with_values
from trainer.config.settings import DEFAULT_OPTIONS, Config
from trainer.data import load
from trainer.data.encoders import pretrained
from trainer.data.encoders.encoder import Encoder
from trainer.data.encoders.terms import TermEncoder
from trainer.data.loading.streamed import unaware_of_ranks
from trainer.data.source import Data, Request, Source
from trainer.engine.events import Observer
from trainer.engine.recipes.origins import is_left_to_us
from trainer.engine.setup import warm_start
from trainer.tasks.auto import ignored_label, wanted_target


def with_every_default(config: Config) -> Config:
    """The config with its targets imported, their arguments checked, and our classes' defaults written out."""
    expose_user_code(config)
    if wants_range_test(config):
        return with_values(with_every_default(with_values(config, {"optim.lr": 1.0})), {"optim.lr": "auto"})
    slots = {name: getattr(config, name) for name in DEFAULT_OPTIONS}
    filled: Any = {name: replace(slot, component=with_defaults(slot.component)) for name, slot in slots.items()}
    return replace(config, **filled)


def wants_range_test(config: Config) -> bool:
    return config.optim.component.args.get("lr") == "auto"


def open_source(config: Config, observer: Observer) -> tuple[Source, Request]:
    """The kind of data, and what the task and the model ask of it."""
    data, model = config.data.component, config.model.component
    source = expect(data, build(data), Source, "a data source; a Dataset goes under data.train, with data=custom")
    sized_by_data = {"num_classes", "out_features", "schema"} & parameters(locate(model)).keys() - model.args.keys()
    request = Request(
        config.data,
        config.seed,
        wanted_target(config.task),
        observer.notice,
        observer.preparing,
        needs_classes=bool(sized_by_data),
        pretrained=_pretrained(model),
        wants_terms=getattr(locate(model), "takes_terms", False) or _defaults_to_terms(config),
        model_arguments=tuple(parameters(getattr(locate(model), "forward", object))),
        ignore_index=ignored_label(config.task),
        earlier_rows=warm_start.earlier_rows(config),
    )
    return source, request


def load_data(config: Config, observer: Observer, encoder: Encoder | None = None) -> Data:
    """Every replica does this alone and comes to the same result. A run that goes on brings its `encoder`."""
    with unaware_of_ranks():
        source, request = open_source(config, observer)
        return load.load_data(source, replace(request, encoder=encoder or warm_start.earlier_encoder(config)))


def _pretrained(model: Component) -> str | None:
    """The name of the model whose preprocessing the data is to follow."""
    if not getattr(locate(model), "brings_preprocessing", False) or not model.args.get("name"):
        return None
    return pretrained.at_revision(str(model.args["name"]), model.args.get("revision"))


def _defaults_to_terms(config: Config) -> bool:
    """Under `config=text`, whether nothing asks for the transformer. An earlier run's encoder settles it."""
    if config.recipe != "text" or not is_left_to_us(config, "model._target_"):
        return False
    if earlier := warm_start.earlier_encoder(config):
        return isinstance(earlier, TermEncoder)
    return is_left_to_us(config, "model", "lora", "data.tokenizer", "data.vocab_size", "data.context")
