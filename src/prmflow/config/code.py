"""The parameters of running programs."""

from typing import Annotated

from pydantic import Field, PositiveInt

from prmflow.config.section import Name, Section

Seconds = Annotated[float, Field(ge=0.05, le=3600)]


class Code(Section):
    """With `domain: code`: what a program may use while its tests run. One that needs more fails."""

    seconds: Seconds = 10.0
    """Processor time."""
    memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024
    """Memory, in MiB."""
    output_mb: Annotated[PositiveInt, Field(le=2**20)] = 8
    """What it may print, and what it may keep in its folder, in MiB each."""
    packages: list[Name] = []
    """Folders of packages that it may import, besides the standard library."""
