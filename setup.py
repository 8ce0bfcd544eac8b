import pathlib
import re

from setuptools import find_packages, setup

HERE = pathlib.Path(__file__).parent
BEAM = "apache-beam>=2.79"
SERVE = [
    *("fastapi>=0.171", "httptools>=0.9", "prometheus-client>=0.27"),
    *("python-multipart>=0.0.38", "uvicorn>=0.59"),
]

setup(
    name="mql-tf",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "mql_tf/__init__.py").read_text())[0],
    description="Video question answering with HTreeMN and Multi-Question Learning, in TensorFlow",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.14,<3.15",  # TensorFlow has no build for 3.15.
    packages=find_packages(include=["mql_tf*", "tfrecords_builder*", "trainers*"]),
    package_data={
        "mql_tf.web": ["static/*"],
        "trainers.launch": ["scripts/*"],
        "trainers.reports": ["templates/*"],
    },
    install_requires=[
        "absl-py>=2.1",
        "av>=19.2",
        "beautifulsoup4>=4.13",
        "filelock>=3.13",
        "grpcio>=1.60",
        "h5py>=3.11",
        "huggingface-hub>=1.0",
        "importlib-resources>=6",  # tensorflow-datasets imports it without asking for it.
        "jinja2>=3.1",
        "keras>=3.16,<4",
        "matplotlib>=3.11",
        "nltk>=3.9",
        "numpy>=2",
        "opencv-contrib-python-headless>=4.10",
        "openpyxl>=3.1",
        "pillow>=11",
        "py-rattler>=0.28",
        "pyarrow>=20",
        "pydantic>=2.12",
        "pyyaml>=6",
        "requests>=2.31",
        "spacy>=3.8,<3.9",
        "srsly>=2.5",
        "tensorboard>=2.22",
        "tensorflow>=2.22,<2.23",
        "tensorflow-datasets>=4.9.10",
        "tensorflow-serving-api>=2.21",
        "tensorflow-text>=2.22,<2.23",
        "tqdm>=4.66",
    ],
    extras_require={
        "beam": [BEAM],
        "cuda": ["tensorflow[and-cuda]>=2.22,<2.23"],
        "serve": SERVE,
        "dev": [
            BEAM,
            *SERVE,
            "mypy",
            "playwright",
            "psutil",
            "pytest",
            "safetensors",
            "pytest-xdist",
            "ruff",
            "types-pyyaml",
            "types-requests",
        ],
    },
    entry_points={"console_scripts": ["mql = trainers.cli.main:main"]},
)
