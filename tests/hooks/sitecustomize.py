"""Python loads this in the processes that a test launches."""

import os
import sys

if "TEST_GATES" in os.environ and any(word.startswith("anygauge") for word in sys.orig_argv[:4]):
    import gates

    gates.install(os.environ["TEST_GATES"])
