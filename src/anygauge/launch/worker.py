"""The program that `elastic.py` starts for each rank. It leaves its error in a file, for the parent to tell."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from anygauge.job.documents import json_text
from anygauge.job.errors import InputError, Interrupted, RunError, ToldElsewhere
from anygauge.job.load import build_job
from anygauge.job.places import write_atomically


def main(folder: Path) -> int:
    threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()
    from anygauge.launch import elastic, rank
    from anygauge.training.preflight import Request

    def tell(kind: str, message: str, signal_number: int = 0) -> None:
        with suppress(OSError):
            outcome = {"kind": kind, "message": message, "signal": signal_number}
            write_atomically(folder / elastic.OUTCOME, json_text(outcome))

    values = json.loads((folder / elastic.REQUEST).read_bytes())
    try:
        rank.train(Request(build_job(values.pop("job")), **values))
        return 0
    except Interrupted as stop:
        if str(stop):
            tell("Interrupted", str(stop), stop.signal_number)
        return 0
    except ToldElsewhere:
        time.sleep(ToldElsewhere.SECONDS_FOR_THE_FIRST)
    except (InputError, RunError) as error:
        tell(type(error).__name__, str(error))
    except Exception:
        tell(
            "crash",
            f"Rank {os.environ['RANK']} failed, and the others were stopped.\n{traceback.format_exc().rstrip()}",
        )
    return 1


def _stop_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    try:
        status = main(Path(sys.argv[1]))
    except KeyboardInterrupt:
        status = 1
    os._exit(status)  # a normal exit could wait for collectives whose other ranks have gone
