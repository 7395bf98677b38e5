"""Shows the size of the cache, and trims it.

  python -m asthma_tf.cache
  python -m asthma_tf.cache --keep_gb=5

Trimming deletes the least recently used audio and features, but no downloaded weights. A later run
recomputes the deleted entries. Do not trim while a run is in progress.
"""

from pathlib import Path
from typing import Any

from asthma_tf import cli, console
from asthma_tf.config.settings import Settings


def main(flag_values: dict[str, Any]) -> None:
    from asthma_tf.audio import cache

    cache_directory = Path(flag_values.get("cache_dir", Settings.cache_dir))
    if "keep_gb" in flag_values:
        print(f"Deleted {cache.trim_cache(cache_directory, flag_values['keep_gb'] * 1e9) / 1e9:.2f} GB.")
    rows = [[kind, f"{size / 1e9:.2f}"] for kind, size in cache.get_usage_bytes(cache_directory).items()]
    print(f"{cache_directory}\n{console.format_table(['Content', 'GB'], rows)}")


if __name__ == "__main__":
    cli.run_command(main, __doc__, ["cache_dir", "keep_gb"])
