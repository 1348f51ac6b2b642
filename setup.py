"""Package metadata lives in settings.ini; this hands it to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_namespace_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]
extras = {
    key.removesuffix("_requirements"): value.split() for key, value in settings.items() if key.endswith("_requirements")
}

setup(
    version=settings["version"],
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["noverec_nb=noverec_nb._modidx:d"],
    },
    packages=find_namespace_packages(include=["noverec_nb*"], exclude=["*.__pycache__"]),
    package_data={"noverec_nb": ["py.typed"], "noverec_nb.assets": ["*/*"]},
)
