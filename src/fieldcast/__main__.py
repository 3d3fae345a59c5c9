"""Entry point for `python -m fieldcast` and `torchrun -m fieldcast`."""

from fieldcast.cli.main import main

if __name__ == "__main__":
    main()
