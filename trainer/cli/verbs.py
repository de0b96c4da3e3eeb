"""The commands, as help, completion and docs/reference.md describe them."""

from typing import NamedTuple


class Verb(NamedTuple):
    module: str  # under trainer.cli, with a function `run_NAME`; imported only when it is used
    usage: str
    summary: str
    keys: dict[str, str]  # `name=VALUE` or `name=one|other`, with its meaning
    examples: tuple[str, ...] = ()


_CONFIG = {
    "config=NAME_OR_FILE": "A YAML file, or a config that `trainer list` shows.",
    "GROUP=OPTION": "Chooses a class, as `optim=sgd` does. `trainer list` shows the options.",
    "KEY=VALUE": "Sets any key of the config. `trainer check` prints them all.",
}
_TRUST = {"trust=true": "Builds the classes that someone else's run names."}
_CHECKPOINT = {"checkpoint=best|last|final|STEP": "By default `final`: the best, or the refitted weights of a series."}
_DEVICE = {"runner.device=DEVICE": "By default the best at hand."}

VERBS = {
    "fit": Verb(
        "train",
        "config=NAME_OR_FILE [key=value ...]",
        "Train, validate, then test the best checkpoint.",
        _CONFIG,
        (
            "config=mnist",
            "config=mnist model=mlp optim=sgd optim.lr=0.1 optim.momentum=0.9",
            "config=table data.path=titanic.csv data.target=Survived",
            "config=images data.path=photos/",
            "data.path=train.npz model._target_=nets.Mlp train.epochs=3",
        ),
    ),
    "check": Verb(
        "check",
        "config=NAME_OR_FILE [key=value ...]",
        "Build everything, try one batch, and print every key. Writes no run.",
        _CONFIG,
        ("config=mnist model=resnet",),
    ),
    "resume": Verb(
        "train",
        "[RUN_OR_SWEEP] [key=value ...]",
        "Continue a run or sweep; by default the newest unfinished one.",
        {"KEY=VALUE": "Changes a key such as `train.epochs`, `optim.lr` or `runner.replicas`.", **_TRUST},
        ("runs/titanic", "runs/titanic train.epochs=30"),
    ),
    "sweep": Verb(
        "train",
        "config=NAME_OR_FILE key=a,b key=interval(x,y) ...",
        "Run many trials and rank them. Also `fit -m`.",
        {**_CONFIG, "sweep.trials=N": "How many settings to try. By default the whole grid, or 20."},
        ("config=mnist optim=adamw,sgd seed=0,1,2", "config=mnist 'optim.lr=tag(log,interval(1e-4,1e-1))'"),
    ),
    "eval": Verb(
        "evaluate",
        "RUN [FILE ...] [key=value ...]",
        "Score the test split or other files.",
        {
            "out=FILE.json": "Writes the scores there too.",
            "task.metrics=[NAME,...]": "By default the run's.",
            "checkpoint=best|last|STEP": "By default `best`.",
            **_DEVICE,
            **_TRUST,
        },
        ("runs/titanic", "runs/titanic other.csv out=scores.json"),
    ),
    "predict": Verb(
        "predict",
        "RUN [FILE ...] [key=value ...]",
        "Predict raw files, or generate text.",
        {
            "out=FILE": "A csv, tsv, parquet or jsonl file. By default CSV goes to standard output.",
            "keep=[COLUMN,...]": "Columns to copy beside the predictions.",
            "prompt=TEXT": "For a language model, in place of files.",
            "length=N": "The most tokens to generate, by default 300.",
            "temperature=T": "By default 0.8, or for chat 0, which takes the likeliest token.",
            "top_k=N": "Draws among this many of the likeliest tokens.",
            "seed=N": "Fixes those draws.",
            **_CHECKPOINT,
            **_DEVICE,
            **_TRUST,
        },
        ("runs/titanic new_rows.csv out=predictions.csv", "runs/book prompt=ROMEO: length=200"),
    ),
    "export": Verb(
        "export",
        "RUN [key=value ...]",
        "Write a model that loads without this package.",
        {
            "format=safetensors|pt2|onnx|huggingface|peft": "By default as `out` ends, or safetensors.",
            "out=PATH": "By default in the run, under `export/`.",
            "raw=true": "Puts a table's preprocessing into the ONNX graph.",
            **_CHECKPOINT,
            **_TRUST,
        },
        ("runs/titanic out=model.onnx raw=true", "runs/chat format=huggingface out=merged/"),
    ),
    "ensemble": Verb(
        "ensemble",
        "RUN_OR_SWEEP ... out=FOLDER",
        "Average runs, chosen on validation data.",
        {"out=FOLDER": "A new folder, which then works as a run does.", **_TRUST},
        ("runs/a runs/b out=runs/both",),
    ),
    "serve": Verb(
        "serve",
        "RUN [key=value ...]",
        "Answer requests for predictions over HTTP.",
        {
            "port=N": "By default 8000.",
            "host=ADDRESS": "By default 127.0.0.1, which only this machine can reach.",
            "max_body=SIZE": "The largest request, as in `64MB`.",
            "max_rows=N": "The most rows in a request.",
            "max_queue=N": "The most requests under way at once.",
            "max_length=N": "The most tokens generated for a request.",
            **_CHECKPOINT,
            **_DEVICE,
            **_TRUST,
        },
        ("runs/titanic port=8080",),
    ),
    "runs": Verb("review", "[FOLDER ...]", "Print a table of runs, with the keys that differ.", {}),
    "report": Verb(
        "review",
        "RUN_OR_SWEEP ... [out=FILE.html]",
        "Write one HTML page with plots, for runs or a sweep.",
        {"out=FILE.html": "By default `report.html` in the run, or for several in the working directory.", **_TRUST},
        ("runs/titanic", "runs/a runs/b out=both.html"),
    ),
    "init": Verb("init", "NAME", "Write a starter config and model file to edit.", {}),
    "list": Verb("listing", "", "List the configs and each group's options.", {}),
    "cache": Verb("cache", "[clear]", "List or empty the cache of decoded data.", {}),
    "completion": Verb("completion", "bash|zsh|fish", "Print the script that completes verbs, configs and keys.", {}),
}


def named_keys(name: str) -> dict[str, list[str]]:
    """The keys that a verb takes by name, each with the words that may follow it."""
    forms = (form.partition("=") for form in VERBS[name].keys)
    # Capitals stand for whatever the user writes there.
    return {key: [word for word in values.split("|") if word.islower()] for key, _, values in forms if key.islower()}
