import sys

from megaplato.cli import main

if __name__ == "__main__":
    # `deepspeed --module megaplato train ...` puts its --local_rank before the command.
    sys.argv[1:3] = sorted(sys.argv[1:3], key=lambda argument: argument.startswith("--local_rank="))
    main()
