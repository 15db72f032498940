"""The loss on a user's token files."""

from collections.abc import Sequence

import numpy as np

from trunkline.base.errors import InputError
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Stream, file_part, windows
from trunkline.evaluate.scores import LanguageModel, Ratio, Scores, Tokens
from trunkline.evaluate.text import rolling_nats
from trunkline.spec.recipes import TokenFiles
from trunkline.spec.scoring_jobs import Scored

# No documents can be seen in tokens, so an item is a piece with this many targets.
PIECE_TARGETS = 4096


def pieces(scored: Scored) -> list[Tokens]:
    """Cut an evaluation's tokens into pieces that overlap by one token."""
    assert isinstance(scored.recipe.data, TokenFiles)
    stream = Stream([file_part(file) for file in scored.token_files])
    targets = min(len(stream) - 1, scored.recipe.most_tokens or len(stream))
    found = [rows[0] for rows in windows(stream, PIECE_TARGETS, 1, targets)]
    check_unchanged(scored.token_files)
    vocab_size = scored.recipe.data.vocab_size
    if any(piece.min() < 0 or piece.max() >= vocab_size for piece in found):
        raise InputError(
            f"{scored.place}: it has a token outside its vocabulary of {vocab_size:,}. "
            'Check "vocab_size" and "dtype".'
        )
    return found


def score(model: LanguageModel, items: Sequence[Tokens], place: str) -> Scores:
    counts = np.array([len(piece) - 1 for piece in items], float)
    return Scores(
        {"loss": Ratio(rolling_nats(model, items), counts)}, {"tokens": int(counts.sum())}
    )
