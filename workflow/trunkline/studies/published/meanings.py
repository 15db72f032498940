"""What the columns mean that set a study beside the published results."""

from trunkline.report.meanings import Meanings

REPRODUCTION = Meanings(
    "reproduction",
    "A row for each published claim that bears on a section of the study, and for each run or pair "
    "that has published settings. It sets the study "
    "[beside the published results](fitting.md#beside-the-published-results).",
    {
        "claim": "What is compared, in words.",
        "published ours": "What the published results and this study show, as text.",
        "comparable": (
            "How the two are compared: by `value` for a run with a published recipe, by `outcome` "
            "for an OOM pair with published settings, and otherwise by `direction only`. It is "
            "`no` if the study does not test the claim."
        ),
        "verdict": (
            "For a value or an outcome, `agrees` or `differs`. For a direction, `same direction`, "
            "`opposite direction`, `no change` or `mixed`. Otherwise `not tested`."
        ),
    },
)
