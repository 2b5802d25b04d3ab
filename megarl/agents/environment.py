"""The environment variables that an agent inherits. It may run the model's commands, so they are few."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from megarl.agents.endpoint import Endpoint
from megarl.errors import UserError

_ALLOWED = """
    PATH HOME PWD TMPDIR LD_LIBRARY_PATH XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME HF_HOME
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS
    USER LOGNAME SHELL TERM TZ LANG LANGUAGE LC_ALL LC_CTYPE LC_COLLATE LC_MESSAGES LC_NUMERIC LC_TIME
    PYTHONPATH PYTHONHOME PYTHONHASHSEED PYTHONUNBUFFERED PYTHONUTF8 PYTHONIOENCODING PYTHONNOUSERSITE
    PYTHONDONTWRITEBYTECODE VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYENV_VERSION
    OMP_NUM_THREADS CUDA_VISIBLE_DEVICES OPENAI_AGENTS_DISABLE_TRACING
"""


def agent_environment(inherited: Mapping[str, str], passed: Collection[str], host: str) -> dict[str, str]:
    """`passed` has names and globs. `host` is the endpoint's, which is reached without a proxy."""
    for name in passed:
        if name not in inherited and set(name).isdisjoint("*?["):
            raise UserError(f"agent.pass_env names {name}, which is not set")
    patterns, each_episodes_own = [*_ALLOWED.split(), *passed], Endpoint("", "", 0).variables()
    environment = {
        name: value
        for name, value in inherited.items()
        if name not in each_episodes_own and any(fnmatchcase(name, pattern) for pattern in patterns)
    }
    environment.setdefault("PYTHONUNBUFFERED", "1")  # or a killed agent's output would be lost
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send episodes to OpenAI
    direct = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), host]))
    return environment | {"no_proxy": direct, "NO_PROXY": direct}
