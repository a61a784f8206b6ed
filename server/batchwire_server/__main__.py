import sys

from batchwire_server.core.process import tune_process


def main() -> None:
    tune_process()
    try:
        from batchwire_server.commands import cli
    except ModuleNotFoundError as error:
        sys.exit(
            f"batchwire-server needs {error.name}, which comes with the server extra. "
            'In a clone of batchwire, run: pip install ".[server]"'
        )
    cli.main()


if __name__ == "__main__":
    main()
