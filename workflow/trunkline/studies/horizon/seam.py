"""What a forecast and a search for a mix ask of the pretraining sweep that they are part of."""

import abc

from trunkline.spec.recipes import PretrainRecipe
from trunkline.studies.horizon.corpora import Corpora
from trunkline.studies.horizon.lines import PretrainLine
from trunkline.studies.horizon.user_code import UserCode
from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.search import Search
from trunkline.sweep.trainable import Trainable

Searched = tuple[PretrainLine, Search]


class Planner(Trainable[PretrainLine]):
    @abc.abstractmethod
    def recipe(self, line: PretrainLine, candidate: Candidate) -> PretrainRecipe: ...

    @abc.abstractmethod
    def code_of(self, line: PretrainLine) -> UserCode: ...

    @abc.abstractmethod
    def corpora_of(self, line: PretrainLine) -> Corpora: ...

    @abc.abstractmethod
    def tokens_of(self, line: PretrainLine) -> str:
        """Give a value that is equal for lines with the same tokenizer."""

    @abc.abstractmethod
    def size(self, line: PretrainLine, config: Config) -> int:
        """Count the parameters that a token uses in a configuration's model."""
