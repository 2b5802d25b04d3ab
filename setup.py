from pathlib import Path

from setuptools import find_namespace_packages, setup

setup(
    name="megarl",
    version="0.1.0",
    description="Reinforcement learning for language models on Megatron-Core and SGLang",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.13",
    # megarl/recipes is a symlink to recipes/, which is how they ship as megarl.recipes.
    packages=find_namespace_packages(include=["megarl", "megarl.*"], exclude=["*.__pycache__"]),
    package_data={"": ["py.typed", "*.yaml", "*.md", "*.html", "*.css", "*.js"]},
    entry_points={"console_scripts": ["megarl = megarl.cli.main:main"]},
    install_requires=[
        "aiohttp>=3.10",
        "huggingface-hub",
        "jinja2",
        "math-verify>=0.9",
        "megatron-core==0.16.1; python_version < '3.12'",
        "megatron-core==0.21.0; python_version >= '3.12'",
        "numpy",
        "omegaconf>=2.3",
        "psutil",
        "pyarrow>=21",
        "pyyaml",
        "rich",
        "safetensors",
        "tensorboard",
        "torch>=2.11,<2.16",
        "transformers>=5.19,<6",
        "triton; sys_platform == 'linux'",
    ],
    extras_require={
        "datasets": ["datasets>=4"],
        # Only for GPUs: transformers calls its kernels wherever it imports, also on a CPU.
        "fla": ["fla-core>=0.6.2", "triton>=3.7.1"],  # with an older Triton, it has no backward on Hopper
        "sglang": ["sglang==1.0.1"],
        "transformer-engine": ["transformer-engine[pytorch]"],
        "wandb": ["wandb"],
        "dev": [
            "build",
            "datasets>=4",
            "gymnasium",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-timeout",
            "pytest-xdist>=3.8",
            "ruff",
            "setuptools>=77",
            "skyrl-gym",
            "types-psutil",
            "types-pyyaml",
            "uv",
            "wandb",
        ],
    },
)
