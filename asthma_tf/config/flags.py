"""Parses flags and flag files. Lower layers receive `Settings`, and never read flags."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from asthma_tf.config import defaults, settings
from asthma_tf.config.settings import ChoiceParser, FlagValues, Option
from asthma_tf.config.table_options import TABLE_FLAGS
from asthma_tf.errors import SettingsError

_PACKAGE_ROOT = Path(__file__).parents[1]
# Inside the package once it is installed, and a sibling of it in a checkout.
FLAG_DIRECTORY = (_PACKAGE_ROOT if (_PACKAGE_ROOT / "flags").is_dir() else _PACKAGE_ROOT.parent) / "flags"
SETTINGS_FLAGS = tuple(settings.OPTIONS)
EXPORT_FLAGS = (
    "export_dir",
    "format",
    "prevalence",
    "sensitivity",
    "calibrate_on",
    "same_corpus",
    "cache_dir",
    *TABLE_FLAGS,
)
ASSESS_FLAGS = ("metadata", "match_on", "task", "unit", *TABLE_FLAGS)
DEFAULT_TRIAL_COUNT = 3
# Rewrites the lines of a flag file, which may come from an earlier release.
FlagFileMigration = Callable[[list[str]], list[str]]

OPTIONS = {
    **settings.OPTIONS,
    "run_dir": Option(settings.PATH, "The run directory."),
    "model": Option(settings.PATH, "A run directory or an export."),
    "out": Option(settings.PATH, "A new directory for the results."),
    "export_dir": Option(settings.PATH, "Output directory. Default: the run's export/ or litert/."),
    "format": Option(ChoiceParser(["saved_model", "litert"]), "For TF Serving (default), or for a phone."),
    "calibrate_on": Option(
        settings.ABSOLUTE_PATH, "A manifest of new, labelled people to refit calibration and threshold on."
    ),
    "embeddings": Option(settings.PATH, "A new .npy file for the embedding of each output row."),
    "by": Option(
        ChoiceParser(["recording", "visit", "participant"]),
        "The unit of an output row. A visit also gets its change from earlier visits. Default: recording.",
    ),
    "timeline": Option(settings.PATH, "A new .csv for each segment's contribution, with .png figures."),
    "allow_unfamiliar": Option(settings.BOOLEAN, "Score recordings that would get the status unfamiliar."),
    "keep_gb": Option(settings.NON_NEGATIVE, "Trim the cached audio and features to this size in gigabytes."),
    "scores": Option(settings.PATH, "Another tool's scores to check: participant, label, probability."),
    "same_corpus": Option(
        settings.BOOLEAN,
        "This corpus's participant ids are the training corpus's; --nosame_corpus if its people are new.",
    ),
    "variants": Option(settings.NAMES, "Flag files by name or path, or 'paper' for all rows of its Table 2."),
    "vary": Option(
        settings.VARIATIONS, "A variant for each value, as in --vary=ssl_weight=0.01,0.1. May be repeated."
    ),
    "select": Option(settings.BOOLEAN, "Export the variant with the best validation scores."),
    "study_dir": Option(settings.PATH, "The study directory. Repeat the command to resume."),
    "trials": Option(
        settings.IntegerParser(1),
        f"Runs of each variant, with seeds from --seed up. Default: {DEFAULT_TRIAL_COUNT}.",
    ),
    "baseline": Option(
        settings.TextParser("a variant's name", allow_empty=True),
        "The variant that the others are compared with. Default: the first.",
    ),
}


def parse_arguments(
    names: Iterable[str], arguments: Sequence[str], migrate: FlagFileMigration = list
) -> tuple[FlagValues, list[str]]:
    """Returns the parsed values of the flags in `arguments`, and the positional arguments."""
    defined_flags = flags.FlagValues()
    for name in names:
        # Only the syntax differs here: `parse_values` converts each value, as it does a Python keyword.
        define: Any = {
            settings.BOOLEAN: flags.DEFINE_boolean,
            settings.VARIATIONS: flags.DEFINE_multi_string,
        }.get(OPTIONS[name].parser, flags.DEFINE_string)
        define(name, None, OPTIONS[name].help, flag_values=defined_flags)
    try:
        positional = defined_flags(["asthma_tf", *_expand_flag_files(arguments, migrate)])[1:]
    except (flags.Error, UnicodeError) as error:
        raise SettingsError(f"{error}\nSee --help for the flags.") from error
    return defaults.parse_values(defined_flags.flag_values_dict(), OPTIONS), positional


def read_flag_file(path: Path | str, migrate: FlagFileMigration = list) -> FlagValues:
    flag_values, positional = parse_arguments(SETTINGS_FLAGS, [f"--flagfile={path}"], migrate)
    if positional:
        raise SettingsError(f"{path}: {positional[0]!r} is not a flag. Write one --name=value per line.")
    return flag_values


def find_flag_file(name: Path | str) -> Path:
    """Resolves a path, or a packaged file's name: rr_0.1, rr_0.1.flags or flags/rr_0.1.flags."""
    path = settings.expand_path(name)
    packaged_path = FLAG_DIRECTORY / (path.name.removesuffix(".flags") + ".flags")
    if not path.is_file() and path.parent in (Path(), Path("flags")) and packaged_path.is_file():
        return packaged_path
    return path


def _expand_flag_files(arguments: Sequence[str], migrate: FlagFileMigration) -> list[str]:
    """Replaces each --flagfile argument with the lines of its file."""
    expanded: list[str] = []
    remaining = iter(arguments)
    for argument in remaining:
        flag, _, value = argument.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        if not (name := value or next(remaining, "")):
            raise SettingsError("--flagfile is empty. Pass a path, or omit the flag.")
        lines = flags.FlagValues().read_flags_from_files([f"--flagfile={find_flag_file(name)}"])
        expanded += migrate(lines)
    return expanded


def format_help(names: Iterable[str]) -> str:
    entries = []
    for name in names:
        option = OPTIONS[name]
        choices = "=" + "|".join(option.parser.choices) if isinstance(option.parser, ChoiceParser) else ""
        entries += [f"  --{name}{choices}", textwrap.indent(textwrap.fill(option.help, 94), " " * 6)]
    return "\n".join(entries)


def format_arguments(values: Mapping[str, Any]) -> list[str]:
    """Returns command-line arguments that `parse_arguments` converts back to `values`."""
    texts = {
        name: ",".join(value) if isinstance(value, tuple | list) else value for name, value in values.items()
    }
    return [f"--{name}={text}" for name, text in texts.items() if text is not None]
