"""Patterns that recognize a secret, such as an access token, by its name or by its form."""

import re

SECRET_NAME = re.compile(
    r"(?i)(?![\w-]*(?:eos|bos|pad|unk|sep|mask|stop|end|start|special|per|first|last)[_-]token)"
    r"([\w-]*[_-])?(token|secret|pass(word|wd|phrase)?|credentials?|auth|dsn|webhook(_url)?)"
    r"|[\w-]*(password|passwd|apikey)|[\w-]+[_-]pwd"
    r"|([\w-]*[_-])?(api|access|secret|private|license|wandb|openai|comet|aws)[_-]key(_id)?"
    r"|(?-i:[A-Z0-9_]+_KEY)"
)
# The name and password in an address.
IN_AN_ADDRESS = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@${]+(?=@)")
# Access tokens of the Hub, GitHub, W&B, model providers, AWS and Slack.
SECRET_FORM = re.compile(
    r"\b(?:hf_|gh[pos]_|github_pat_|wandb_v1_|sk-|xox[bp]-)[\w-]{30,}|\bAKIA[A-Z0-9]{16}\b"
    r"|PRIVATE KEY-----|hooks\.slack\.com/services/[\w/]+"
)
