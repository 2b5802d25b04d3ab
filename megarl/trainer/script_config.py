"""Finds the configuration that a recipe or a user's script would run with, by running it up to `Run`."""

import pkgutil
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path

from megarl.config import Config
from megarl.errors import UserError

_RECIPES = Path(__file__).parents[1] / "recipes"

only_reading_config = ContextVar("only_reading_config", default=False)


class _ConfigReached(BaseException):
    """Stops a script when it creates a `Run`. It is a `BaseException`, so `except Exception` misses it."""

    def __init__(self, config: Config) -> None:
        self.config = config


def stop_if_only_reading_config(config: Config) -> None:
    if only_reading_config.get():
        raise _ConfigReached(config)


def configuration_of(program: str, arguments: Sequence[str]) -> Config:
    """Returns the configuration of `program`, a recipe's name or the path of a script that ends in `.py`."""
    recipes = [module.name for module in pkgutil.iter_modules([str(_RECIPES)]) if module.ispkg]
    is_script = program.endswith(".py")
    if is_script and not Path(program).is_file():
        raise UserError(f"no such script: {program}")
    if not is_script and program not in recipes:
        raise UserError(f"{program} is neither a recipe ({', '.join(recipes)}) nor a script that ends in .py")
    script = Path(program) if is_script else _RECIPES / program / "__main__.py"
    if is_script:
        sys.path.insert(0, str(script.resolve().parent))  # as Python does for a script
    token, original_argv = only_reading_config.set(True), sys.argv
    try:
        sys.argv = [program, *arguments]
        runpy.run_path(str(script), run_name="__main__")
    except _ConfigReached as reached:
        return reached.config
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{program} failed before it made a megarl.Run:\n{traceback.format_exc()}") from error
    finally:
        sys.argv = original_argv
        only_reading_config.reset(token)
    raise UserError(f"{program} ended without making a megarl.Run; it should call megarl.launch(train)")
