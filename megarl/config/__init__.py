"""Typed configuration: all components' sections together, loaded from YAML and `key=value` arguments."""

from megarl.config.loading import dump_config, load_config, public_settings
from megarl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "public_settings"]
