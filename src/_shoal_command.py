"""The entry point of the `shoal` command. It is outside the package, so that it runs before torch
is imported: collecting garbage during that import finds next to nothing, and delays every job."""

import gc


def main() -> None:
    gc.disable()
    from shoal import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
