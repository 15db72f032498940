"""Python runs this at every start, since the tests put this folder on PYTHONPATH."""

import os

if os.environ.get("TEST_STEP_GATE"):
    import step_gate

    step_gate.install(os.environ["TEST_STEP_GATE"])
elif os.environ.get("TEST_WARM_SOCKETS"):
    import warm_client

    warm_client.hand_over(os.environ["TEST_WARM_SOCKETS"])
