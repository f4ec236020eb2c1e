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
    """Maximum number of training problems, and of problems with imported labels; null keeps all."""
    validation: PositiveInt | None = None
    """Maximum number of validation problems; null keeps all."""
    test: PositiveInt | None = None
    """Maximum number of test problems; null keeps all."""
    extra: PositiveInt | None = None
    """Maximum number of problems from each set in `data/held_out`; null keeps all."""
    steps_per_source: PositiveInt | None = None
    """Maximum imported training steps per `source`. If set, the `train` limit does not apply to imported labels."""


class Prepare(Section):
    """Where problems come from, and how they are split."""

    data: Name = "data"
    """A file or folder of problems, logged solutions and step labels."""
    hub: list[Name] = []
    """Hub data sets, each as `NAME[:CONFIG][@REVISION]`."""
    builtin: PositiveInt = 1000
    """Problems to generate, besides the written ones, when there is no data file and no Hub data set."""
    builtin_with_labels: bool = False
    """Also generate the built-in problems when the data has only step labels, and no answers."""
    question_column: str | None = None
    """Column that holds the question; null looks for the usual names."""
    answer_column: str | None = None
    """Column that holds the answer; null looks for the usual names."""
    messages_column: str | None = None
    """Column that holds a log's chat, such as `request.messages`; null looks for the usual names."""
    outcome_column: str | None = None
    """Column that says whether a log passed, such as `info.solved`; null looks for the usual names."""
    group_column: str | None = None
    """Column whose equal values keep rows in one split; null takes `group`, or else a log's task or session id."""
    encoding: Annotated[Name, AfterValidator(_is_encoding)] | None = None
    """Encoding of text files, such as `cp1252`; null reads Unicode."""
    decimal_comma: bool | None = None
    """Whether `2,5` in a table's answers means 2.5; null infers it from the delimiter and the other answers."""
    choice_answer: Literal["auto", "index_from_0", "index_from_1", "text"] = "auto"
    """How to read a numeric answer to a multiple-choice question; `auto` infers it from the file."""
    prefer_outcomes: bool = False
    """Read a row that has both an outcome and an answer as a log, and not as a problem with a gold answer."""
    validation_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Fraction of problems held out for calibration and promotion, in addition to the data's own validation split."""
    test_share: Share = 0.15
    """Fraction of problems held out for test, in addition to the data's own test split."""
    split_revision: PositiveInt = 1
    """A question keeps its split when the shares change. Raise this to split all data afresh."""
    near_duplicate: Annotated[float, Field(gt=0, le=1)] = 0.8
    """Word-set overlap with a held-out problem at which a training problem is dropped."""
    limit: Limits = Limits()

    def for_other_files(self) -> "Prepare":
        """The settings for reading held-out sets, which have their own columns for questions and answers."""
        shared = {"encoding", "decimal_comma", "choice_answer", "prefer_outcomes"}
        return Prepare(**self.model_dump(include=shared | {"messages_column", "outcome_column", "group_column"}))

    @model_validator(mode="after")
    def leaves_training_problems(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("validation_share and test_share leave nothing to train on; keep their sum below 1")
        return self
