import re
from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="asthma_tf",
    version=re.search(r'__version__ = "(.+)"', Path("asthma_tf/_version.py").read_text())[1],
    description="Train, check and deploy models that predict asthma from speech, breath and cough",
    license="MIT",
    python_requires=">=3.14",
    packages=[*find_packages(include=["asthma_tf", "asthma_tf.*"]), "asthma_tf.flags"],
    package_dir={"asthma_tf.flags": "flags"},
    package_data={"": ["*.flags", "*.json", "templates/*.jinja", "py.typed", "licences/*.txt"]},
    install_requires=[
        "absl-py>=2.5",
        "ai-edge-litert>=2.5",
        # Before 19, a tag that is not UTF-8 fails the whole file. Major releases remove arguments.
        "av>=19.2,<20",
        "beautifulsoup4>=4.15",
        "filelock>=4.7",
        "huggingface-hub>=2.10",
        "iterative-stratification>=0.1.9",
        "jinja2>=3.1",
        "joblib>=1.6",
        # model/classifier.py overrides a private part of fit(); test before raising this.
        "keras>=3.16,<3.17",
        "matplotlib>=3.11",
        "msgspec>=0.23",
        # TensorFlow 2.22 cannot be imported beside NumPy 2.6.
        "numpy>=2.5,<2.6",
        "openpyxl>=3.1",
        "pandas>=3.1",
        "platformdirs>=4.16",
        "pooch>=1.9",
        "psutil>=7.2",
        "safetensors>=0.8",
        "scikit-learn>=1.10",
        "scipy>=1.18",
        # tensorflow-hub imports pkg_resources, which setuptools 82 removed.
        "setuptools>=81,<82",
        "tensorboard>=2.22",
        "tensorflow>=2.22,<2.23",
        "tensorflow-hub>=0.16.1",
        "tensorflow-serving-api>=2.21",
        "tqdm>=4.70",
        "xxhash>=4.1",
    ],
    extras_require={
        "test": [
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
        ],
        "benchmark": ["librosa", "opensmile", "torch", "transformers"],
        "gpu": ["tensorflow[and-cuda]>=2.22,<2.23; sys_platform == 'linux'"],
    },
)
