"""--columns, --missing_values and --label_range, which settle how a user's table is read."""

import dataclasses
import math
import shlex
from collections.abc import Mapping
from typing import Any

from absl import flags

TABLE_FLAGS = ("columns", "missing_values", "label_range")
# A column that is assigned one of these roles takes the role's name.
NAMED_ROLES = (
    *("path", "participant", "submission", "modality", "split", "group"),
    *("label", "fold", "probability", "prediction", "estimate"),
)
# A column keeps its name in these roles. `id_scope` is a column, such as the site, in which ids are unique.
_OTHER_ROLES = ("visit", "date", "time", "start", "end", "duration", "channel", "id_scope")


@dataclasses.dataclass(frozen=True)
class TableOptions:
    columns: tuple[str, ...] | None = None  # ROLE:HEADER, where an empty header means that no column has it
    missing_values: tuple[str, ...] | None = None
    label_range: str | None = None  # LOW:HIGH

    @classmethod
    def from_flags(cls, flag_values: Mapping[str, Any]) -> TableOptions:
        return cls(**{name: flag_values.get(name) for name in TABLE_FLAGS})

    @property
    def label_bounds(self) -> tuple[float, float] | None:
        return _parse_bounds(self.label_range) if self.label_range else None

    def get_headers(self, role: str) -> list[str] | None:
        """Returns the headers that --columns assigns to `role`, or None if it does not mention `role`."""
        headers = [pair.partition(":")[2] for pair in self.columns or () if pair.startswith(f"{role}:")]
        return list(filter(None, headers)) if headers else None

    def format_columns_flag(self, role: str, *headers: str) -> str:
        """Returns the current --columns, with `role` assigned to `headers` or to no column."""
        pairs = [pair for pair in self.columns or () if not pair.startswith(f"{role}:")]
        pairs += [f"{role}:{header}" for header in headers or [""]]
        return f"--columns={shlex.quote(','.join(pairs))}"


DEFAULT_OPTIONS = TableOptions()


class ColumnRolesParser(flags.ArgumentParser):
    """Parses ROLE:HEADER pairs, or a dict from a role to a header, a list of headers or None."""

    syntactic_help = (
        f"ROLE:COLUMN pairs. The roles are {', '.join(NAMED_ROLES + _OTHER_ROLES)}, and only visit may repeat"
    )

    def parse(self, argument: Any) -> Any:
        pairs: list[Any]
        if isinstance(argument, Mapping):
            pairs = [
                (role, header or "")
                for role, value in argument.items()
                for header in (value if isinstance(value, list | tuple) else [value])
            ]
        else:
            texts = argument.split(",") if isinstance(argument, str) else argument
            pairs = [text.split(":", 1) for text in texts if text]
        pairs = [(role.strip().lower(), str(header).strip(" '\"")) for role, header in pairs]
        roles = [role for role, _ in pairs if role != "visit"]
        if len(set(roles)) < len(roles) or not set(roles) <= {*NAMED_ROLES, *_OTHER_ROLES}:
            raise ValueError(argument)
        # A comma separates the pairs in run.flags. Headers are compared without it.
        return tuple(f"{role}:{header.replace(',', ' ')}" for role, header in pairs)


class MissingValuesParser(flags.ArgumentParser):
    syntactic_help = "a list of codes, such as 999,-3"

    def parse(self, argument: Any) -> Any:
        values = str(argument).split(",") if isinstance(argument, str | int | float) else argument
        return tuple(filter(None, (str(value).strip() for value in values)))


class RangeParser(flags.ArgumentParser):
    """Parses LOW:HIGH or a pair, in which either bound may be omitted."""

    syntactic_help = "LOW:HIGH, such as 0.3:8"

    def parse(self, argument: Any) -> str:
        if not isinstance(argument, str):
            argument = ":".join("" if bound is None else str(bound) for bound in argument)
        low, high = _parse_bounds(argument)
        if not low < high:
            raise ValueError(argument)
        return f"{low:.15g}:{high:.15g}"


def _parse_bounds(text: str) -> tuple[float, float]:
    low, high = text.split(":")
    return float(low or -math.inf), float(high or math.inf)
