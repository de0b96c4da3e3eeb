"""The ways a command ends badly, and how each is put to the user."""

import difflib
import errno
import sysconfig
import traceback
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from trainer.concealment import conceal


class TrainerError(Exception):
    """An error whose message says everything, so it is shown without a traceback."""

    exit_status = 1
    told_elsewhere = False  # another replica prints it


class Refused(TrainerError):
    """The config or the data is wrong."""

    exit_status = 2


class Failed(TrainerError):
    """The run could not go on."""


class Unwritable(Failed):
    """The disk is at fault and the run is not, so the run can go on once that is put right."""


class NotUploaded(Failed):
    """The end of a run did not reach its URL. The message says where the local copy is."""


def suggest(name: str, valid: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = sorted(set(valid))
    by_lower_case = {candidate.lower(): candidate for candidate in reversed(names)}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5):
        return f"Did you mean {prefix}{by_lower_case[nearest[0]]}?"
    return f"Valid here: {abridge(names, 30)}." if names else "Nothing can be set here."


def require(purpose: str, *packages: str) -> None:
    """Refuse unless each package is installed. pip must know it by the name that imports it."""
    if lacking := [package for package in packages if not find_spec(package)]:
        raise Refused(f"{purpose} needs more than is installed. Add it with: pip install {' '.join(lacking)}")


def abridge(values: Iterable[object], most: int = 12) -> str:
    """The values between commas; of a long list, the first few and their count."""
    texts = [str(value) for value in values]
    return ", ".join(texts[:most]) + (f", ... ({len(texts)} in all)" if len(texts) > most else "")


def user_frames(error: BaseException) -> str:
    """The part of the traceback that lies in the user's own files; empty if none does."""
    frames = traceback.extract_tb(error.__traceback__)
    return "".join(traceback.format_list([frame for frame in frames if _is_users(Path(frame.filename))]))


def _is_users(file: Path) -> bool:
    # By the folder's name, since an environment may draw on the packages of another.
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    is_ours = file.is_relative_to(Path(__file__).parent)
    is_pythons = file.is_relative_to(sysconfig.get_path("stdlib"))
    return file.suffix == ".py" and not (is_installed or is_ours or is_pythons)


def explain(error: BaseException) -> str:
    """Our own message as it is; for any other error, the user's frames or, where there are none, every frame."""
    return conceal(_describe(error))


def _describe(error: BaseException) -> str:
    if isinstance(error, TrainerError):
        return str(error)
    if frames := user_frames(error):
        summary = "".join(traceback.format_exception_only(error)).rstrip()
        return f"{summary}\nIn your code (most recent call last):\n{frames}".rstrip()
    return "".join(traceback.format_exception(error)).rstrip()


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def portable(error: BaseException, context: str = "") -> TrainerError:
    """The error in a form that can cross to another process, which a traceback cannot."""
    kind = Unwritable if is_full_disk(error) else Failed
    return (type(error) if isinstance(error, TrainerError) else kind)(context + explain(error))
