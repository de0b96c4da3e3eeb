"""Keep a job at one step for as long as a test needs, so that no test races against it. The job's side is host.Held."""

from pathlib import Path

from harness import wait_for

HELD = "model._target_=host.Held"


def hold_at(step):
    """From now on, a job waits in this step. One that was waiting in another goes on."""
    Path("hold.new").write_text(str(step))
    Path("hold.new").replace("hold")


def is_held_at(step):
    """Whether a job has come to wait in this step."""
    return Path(f"held-{step}").exists()


def let_go():
    Path("hold").unlink()


def wait_until_signalled(step):
    """Until a job that waits in this step has taken note of a stop signal."""
    wait_for(Path(f"signalled-{step}").exists)
