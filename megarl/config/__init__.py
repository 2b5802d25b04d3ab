"""The typed configuration. `loading` reads it, and is not imported here, so that graders start sooner."""

from megarl.config.schema import Config

__all__ = ["Config"]
