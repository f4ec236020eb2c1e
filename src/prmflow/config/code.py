"""The resource limits for running generated programs."""

from typing import Annotated

from pydantic import Field, PositiveInt

from prmflow.config.section import Name, Section

Seconds = Annotated[float, Field(ge=0.05, le=3600)]


class Code(Section):
    """With `domain: code`: resource limits of a program under test. A program that exceeds one fails."""

    seconds: Seconds = 10.0
    """CPU time limit, in seconds."""
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024
    """Memory limit, in MiB."""
    output_mb: Annotated[PositiveInt, Field(le=2**20)] = 8
    """Limit on printed output, and on files in the program's folder, in MiB each."""
    packages: list[Name] = []
    """Folders of packages that a program may import, besides the standard library."""
