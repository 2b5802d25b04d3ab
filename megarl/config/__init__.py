"""The typed configuration, loaded from YAML files and `key=value` arguments."""

from megarl.config.loading import dump_config, load_config, public_settings
from megarl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "public_settings"]
