import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory on the import path. Inside someone else's run, that would run their code.
    if sys.path[0] == os.getcwd():
        del sys.path[0]

    from trainer.cli.main import run

    run()
