"""`trainer serve`."""

from contextlib import closing
from typing import Annotated

from trainer.cli.arguments import Arguments
from trainer.cli.saved_run import load_run
from trainer.config.coerce import Bytes, Within
from trainer.config.settings import Count
from trainer.errors import require
from trainer.inference.serving.limits import Limits
from trainer.output import survive_closed_output
from trainer.report.terminal import Terminal
from trainer.report.text import harmless

Port = Annotated[int, Within(at_least=0, below=65_536)]


def run_serve(arguments: Arguments) -> int:
    arguments.at_most(1)
    host, port = str(arguments.take("host") or "127.0.0.1"), arguments.take_checked("port", Port, 8000)
    limits = Limits(
        max_body=arguments.take_checked("max_body", Bytes, Limits.max_body),
        max_rows=arguments.take_checked("max_rows", Count, Limits.max_rows),
        max_queue=arguments.take_checked("max_queue", Count, Limits.max_queue),
        max_length=arguments.take_checked("max_length", Count, Limits.max_length),
    )
    require("`trainer serve`", "starlette", "uvicorn", "httptools", "uvloop")
    trained = load_run(arguments, Terminal(quiet=True))
    from trainer.inference.serving.server import listen, serve

    survive_closed_output()
    with closing(listen(host, port)) as listener:
        signal = serve(trained, listener, limits, lambda text: print(harmless(text), flush=True))
    return 128 + signal if signal else 0
