"""The ``torch-lot`` program, which ``python -m torch_lot`` also runs."""

import gc


def run() -> None:
    """Imports make a million objects that never die. The collector need not visit them."""
    gc.disable()
    from torch_lot.cli import main

    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    run()
