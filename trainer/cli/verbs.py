"""The commands. Each is `run_NAME` in a module under trainer.cli, which is imported only when it is used."""

from typing import NamedTuple


class Verb(NamedTuple):
    module: str
    usage: str
    summary: str
    keys: str = ""  # its own, besides those of a config


_CONFIG = "config=NAME_OR_FILE [key=value ...]"
VERBS = {
    "fit": Verb("train", _CONFIG, "Train, validate, then test the best checkpoint.", "config"),
    "check": Verb("check", _CONFIG, "Build everything and try one batch. Writes no run.", "config"),
    "resume": Verb("train", "[DIR] [key=value ...]", "Continue a run or sweep; by default the newest unfinished one."),
    "sweep": Verb(
        "train",
        "config=... key=a,b key=interval(x,y)",
        "Run many trials and rank them. Also `fit -m`.",
        "config",
    ),
    "eval": Verb(
        "evaluate",
        "RUN [FILE ...] [checkpoint=best|last|STEP] [out=FILE.json]",
        "Score the test split or other files.",
        "checkpoint out",
    ),
    "predict": Verb(
        "predict",
        "RUN INPUT ... [out=FILE] [keep=[COLUMN]] | RUN prompt=TEXT",
        "Predict raw files, or generate text.",
        "checkpoint out keep prompt length temperature top_k seed",
    ),
    "export": Verb(
        "export",
        "RUN format=safetensors|pt2|onnx|huggingface|peft [raw=true] out=PATH",
        "Write a model that loads without this package.",
        "checkpoint out format raw",
    ),
    "ensemble": Verb("ensemble", "RUN_OR_SWEEP ... out=DIR", "Average runs, chosen on validation data.", "out"),
    "serve": Verb(
        "serve",
        "RUN [port=8000] [host=127.0.0.1]",
        "Answer requests for predictions over HTTP.",
        "checkpoint port host max_body max_rows max_queue max_length",
    ),
    "runs": Verb("review", "[DIR]", "A table of runs, with the keys that differ."),
    "report": Verb("review", "DIR ... [out=FILE]", "One HTML page with plots, for runs or a sweep.", "out"),
    "init": Verb("configs", "NAME", "Write a starter config and model file to edit."),
    "list": Verb("configs", "", "List the configs and each group's options."),
    "cache": Verb("cache", "[clear]", "List or empty the cache of decoded data."),
    "completion": Verb("completion", "bash|zsh|fish", "Print the script that completes verbs, configs and keys."),
}
