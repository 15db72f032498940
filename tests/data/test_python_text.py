"""The built-in corpora of code and of prose."""

from trunkline.data.documents import code_documents, prose_documents

WORDS = "Say what it does, in so many words that this is no stock phrase of the whole library."
BODY = "return first_argument + second_argument + first_argument * second_argument"
SOURCE = f"""
class Thing:
    'Short.'
    def method(first_argument, second_argument):
        '{WORDS}'
        {BODY}  # A comment.
    def short(self): pass
"""


def test_code_has_no_prose_and_prose_no_code():
    assert list(code_documents(SOURCE)) == [
        f"def method(first_argument, second_argument):\n    {BODY}"
    ]
    assert list(prose_documents(SOURCE)) == [WORDS]
