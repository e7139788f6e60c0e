"""The program that `elastic.py` starts for each rank. It leaves its error in a file, for the parent to tell."""

import json
import os
import re
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from anygauge.job.documents import json_text
from anygauge.job.errors import InputError, Interrupted, RunError, ToldElsewhere
from anygauge.job.load import build_job
from anygauge.job.places import write_atomically
from anygauge.launch import elastic, rank
from anygauge.training.preflight import Request


def main(folder: Path) -> int:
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
    except (InputError, RunError, OSError) as error:
        tell("InputError" if isinstance(error, InputError) else "RunError", str(error))
    except Exception as error:
        report = traceback.format_exc().rstrip()
        lost_contact = re.search(r"(?i)connection (closed|reset)|broken pipe|remote process exited", str(error))
        tell("lost contact" if lost_contact else "crash", f"A rank failed, and the others were stopped.\n{report}")
    return 1


if __name__ == "__main__":
    try:
        status = main(Path(sys.argv[1]))
    except KeyboardInterrupt:
        status = 1
    os._exit(status)  # a normal exit could wait for collectives whose other ranks have gone
