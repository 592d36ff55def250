"""`megaplato train` as a script, for launchers: deepspeed launchers/pretrain.py +experiment=plato2_stage1"""

import sys

from megaplato.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
