import argparse
import tomllib
from importlib import import_module
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments", description="Run one experiment.")
    parser.add_argument("config", type=Path, help="a TOML file, such as configs/quickstart.toml")
    parser.add_argument("--only", default="", help="run only the cases whose name holds this text")
    arguments = parser.parse_args()
    if not arguments.config.is_file():
        parser.error(f"there is no file {arguments.config}")
    config = tomllib.loads(arguments.config.read_text(encoding="utf-8"))
    if "case" in config:
        config["case"] = [case for case in config["case"] if arguments.only in case["name"]]
        if not config["case"]:
            parser.error(f"no case has {arguments.only!r} in its name")
    import_module(f"experiments.{config['experiment']}").run(config)


if __name__ == "__main__":
    main()
