import sys

from batchwire_server.core.process import tune_process
from batchwire_server.errors import SetupError


def main() -> None:
    tune_process()
    try:
        from batchwire_server.commands import cli
    except ModuleNotFoundError as error:
        sys.exit(
            f"batchwire-server needs {error.name}, which comes with the server extra. "
            'In a clone of batchwire, run: pip install ".[server]"'
        )
    except SetupError as error:  # the kernel is missing
        sys.exit(f"batchwire-server: {error}")
    cli.main()


if __name__ == "__main__":
    main()
