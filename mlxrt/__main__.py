"""`python -m mlxrt` is the `mlxrt` command."""

from mlxrt.cli import main

if __name__ == "__main__":
    main()
