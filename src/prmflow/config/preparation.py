"""The parameters of the prepare stage."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from prmflow.config.section import Name, Section, Share


def _is_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is no encoding; give one such as utf-8, cp1251 or shift_jis") from None
    return name


class Limits(Section):
    train: PositiveInt | None = None
    """Most training problems, and most with imported labels; null keeps all."""
    validation: PositiveInt | None = None
    """Most validation problems; null keeps all."""
    test: PositiveInt | None = None
    """Most test problems; null keeps all."""
    extra: PositiveInt | None = None
    """Most problems of each set in `data/held_out`; null keeps all."""
    steps_per_source: PositiveInt | None = None
    """Most imported steps to train on from each `source`, in place of `train` for those; null has no such limit."""


class Prepare(Section):
    """Where problems come from, and how they are split."""

    data: Name = "data"
    """A file or folder of problems, logged solutions and step labels."""
    hub: list[Name] = []
    """Hub data sets, each as `NAME[:CONFIG][@REVISION]`."""
    builtin: PositiveInt = 1000
    """Problems to generate when there is no file and no Hub data set."""
    builtin_with_labels: bool = False
    """Also generate them when the data holds only step labels, with no answers."""
    question_column: str | None = None
    """Column that holds the question; null looks for the usual names."""
    answer_column: str | None = None
    """Column that holds the answer; null looks for the usual names."""
    encoding: Annotated[Name, AfterValidator(_is_encoding)] | None = None
    """Of text files, such as `cp1251`; null tells UTF-8, UTF-16 and Windows-1252 apart."""
    decimal_comma: bool | None = None
    """Whether `2,5` in a table's answers is 2.5; null goes by the delimiter and the other answers."""
    choice_answer: Literal["auto", "index_from_0", "index_from_1", "text"] = "auto"
    """What a number means as the answer to a multiple choice; `auto` takes what fits the file."""
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Share of problems held out for tuning and promotion."""
    test_share: Share = 0.15
    """Share held out for test, besides the data's own test split."""
    near_duplicate: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Word-set overlap with a held-out problem at which a training problem is dropped."""
    limit: Limits = Limits()

    def for_other_files(self) -> "Prepare":
        """Held-out sets are saved as the data is, and have columns of their own."""
        return Prepare(**self.model_dump(include={"encoding", "decimal_comma", "choice_answer"}))

    @model_validator(mode="after")
    def leaves_training_problems(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share leave nothing to train on; keep their sum below 1")
        return self
