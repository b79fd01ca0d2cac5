import argparse
import tomllib
from importlib import import_module
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments", description="Run one experiment.")
    parser.add_argument("config", type=Path, help="a TOML file, such as configs/quickstart.toml")
    parser.add_argument(
        "--only", default="", help="run only the cases with this text in 'TOPIC: NAME'"
    )
    arguments = parser.parse_args()
    if not arguments.config.is_file():
        parser.error(f"there is no file {arguments.config}")
    config = tomllib.loads(arguments.config.read_text(encoding="utf-8"))
    if "cases" in config:
        config["case"] = [
            case
            for path in sorted((arguments.config.parent / config["cases"]).glob("*.toml"))
            for case in tomllib.loads(path.read_text(encoding="utf-8"))["case"]
            if arguments.only in f"{path.stem}: {case['name']}"
        ]
        if not config["case"]:
            parser.error(f"no case has {arguments.only!r} in its name")
    import_module(f"experiments.{config['experiment']}").run(config)


if __name__ == "__main__":
    main()
