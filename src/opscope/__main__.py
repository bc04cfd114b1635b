"""`python -m opscope`, which is how torchrun starts it."""

from opscope.cli.main import main

if __name__ == "__main__":
    main()
