"""Install what training needs too, unless MPV_LIGHT=1. Extras can only add packages; all are listed in setup.cfg."""

import os
from configparser import ConfigParser

from setuptools import setup

config = ConfigParser()
config.read("setup.cfg", encoding="utf-8")
extras = [] if os.environ.get("MPV_LIGHT") == "1" else ["train", "tensorflow", "pictures"]
lists = [config["options"]["install_requires"], *(config["options.extras_require"][extra] for extra in extras)]
setup(install_requires=[line for lines in lists for line in lines.strip().splitlines()])
