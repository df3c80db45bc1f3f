"""Runs the doctor for a test. It changes its process for good, so each run needs its own."""

import linecache
import os
import re
import sys
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryFile

from helpers import ROOT, python


def consult(*words, text=""):
    """As `python tools/doctor.py *words`, where `text` is the patient's code.

    Importing takes longer than most examinations do, so Linux forks this process.
    """
    if sys.platform != "linux" or "keras" in text:
        return python(ROOT / "tools/doctor.py", *words)
    with_torch = bool(re.search(r"(?m)^(import|from) .*\btorch\b", text))
    for name in ["doctor", "matplotlib.pyplot", *["torch._dynamo"] * with_torch]:
        import_module(name)
    with TemporaryFile() as out, TemporaryFile() as errors, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded")
        if not (child := os.fork()):
            be_the_doctor(words, with_torch, out, errors)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        errors.seek(0)
        return CompletedProcess(words, status, out.read().decode(), errors.read().decode())


def be_the_doctor(words, with_torch, out, errors):
    try:
        os.dup2(out.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w", 1, "utf-8"), os.fdopen(2, "w", 1, "utf-8")
        sys.argv = ["doctor.py", *words]
        sys.path.insert(0, str(ROOT / "tools"))  # as Python does for a script
        linecache.clearcache()  # it may hold an earlier test's mine.py
        if with_torch:  # the doctor does this when it sees torch imported
            sys.modules["torch"].set_num_threads(1)
            import_module("examination.libraries").prepare_torch(sys.modules["torch"])
        else:
            sys.modules.pop("torch", None)
        import_module("doctor").main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(99)  # the doctor leaves by itself, so this is a crash


def doctor(text, *flags, file="mine.py"):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text, encoding="utf-8")
    return consult(file, *flags, text=text)
