import sys

from megaplato.cli import main

if __name__ == "__main__":
    # `deepspeed --module megaplato train ...` puts its --local_rank before the command.
    if len(sys.argv) > 2 and sys.argv[1].startswith("--local_rank="):
        sys.argv[1], sys.argv[2] = sys.argv[2], sys.argv[1]
    main()
